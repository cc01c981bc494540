import pytest

import opweave as torch
from opweave import nn
from tests.compiler.graphs import Lambda, Model


def batch_norm(kind, channels):
    layer = kind(channels)
    for each in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        each.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize(("groups", "bias"), [(1, False), (2, True)])
def test_batch_norm_goes_into_the_filters(groups, bias):
    norm = batch_norm(nn.BatchNorm2d, 16)
    model = Model(nn.Sequential(nn.Conv2d(4, 16, 3, groups=groups, bias=bias), norm))
    x = torch.randn(2, 4, 3, 3)
    assert model.kernels(x) == ["packed convolution"]
    norm.running_mean.add_(1)
    model.kernels(x)


def test_scales_and_shifts_go_into_a_linear_layer():
    layers = nn.Linear(8, 16), batch_norm(nn.BatchNorm1d, 16)
    model = Model(Lambda(lambda x, linear, norm: (2 * norm(linear(x)) - 1) / 3, *layers))
    assert model.kernels(torch.randn(16, 8)) == ["packed matmul"]


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, bias: y * bias[:, None],
        lambda y, bias: torch.sub(y, bias, alpha=2),
        lambda y, bias: bias / (y + 9),
        lambda y, bias: bias - y,
        lambda y, bias: y.div(0.7, rounding_mode="floor").clamp(-9, -8),
        lambda y, bias: y * float("inf"),
        lambda y, bias: y * bias.double(),
        lambda y, bias: (y, y * bias),
        lambda y, bias: y.t() * bias,
    ],
)
def test_what_only_looks_like_a_scale_is_left(finish):
    model = Model(Lambda(lambda x, layer: finish(layer(x), layer.bias), nn.Linear(8, 16)))
    assert model.kernels(torch.randn(16, 8)) != ["packed matmul"]
