import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.nn import functional as F

X = np.random.default_rng(0).standard_normal((4, 3, 5))


def legit(x, mean, variance):
    return torch._native_batch_norm_legit(x, None, None, mean, variance, True, 0.25, 1e-5)[0]


def plain(x, mean, variance):
    return F.batch_norm(x, mean, variance, training=True, momentum=0.25)


@pytest.mark.parametrize("function", [plain, legit])
@pytest.mark.parametrize("transform", [lambda f: f, torch.func.functionalize])
def test_training_moves_the_running_statistics(function, transform):
    mean, variance = torch.tensor(np.zeros(3)), torch.tensor(np.ones(3))
    transform(function)(torch.tensor(X, requires_grad=True), mean, variance)
    np.testing.assert_allclose(mean.numpy(), X.mean((0, 2)) / 4)
    np.testing.assert_allclose(variance.numpy(), 0.75 + X.var((0, 2), ddof=1) / 4)
    assert not mean.requires_grad and not variance.requires_grad


def test_instance_norm_tracks_the_average_of_its_samples():
    layer = nn.InstanceNorm1d(3, momentum=1.0, track_running_stats=True).double()
    layer(torch.tensor(X))
    variance = X.var(2, ddof=1).mean(0)
    np.testing.assert_allclose(layer.running_var.numpy(), variance)
    expected = (X[0] - X.mean((0, 2))[:, None]) / np.sqrt(variance[:, None] + 1e-5)
    np.testing.assert_allclose(layer.eval()(torch.tensor(X[0])).numpy(), expected)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(1), nn.GroupNorm(1, 1)])
def test_a_large_mean_does_not_swamp_the_spread(layer):
    x = torch.tensor([1e6 - 1, 1e6 + 1]).repeat(1, 1, 5000)
    np.testing.assert_allclose(layer(x).detach().numpy(), x.numpy() - 1e6, 1e-4)
