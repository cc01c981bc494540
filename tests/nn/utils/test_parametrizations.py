from functools import partial

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.nn import utils
from opweave.nn.utils import parametrizations, parametrize

remove = partial(parametrize.remove_parametrizations, tensor_name="weight")


def trained(wrap, inputs=4, outputs=3):
    torch.manual_seed(0)
    module, x = wrap(nn.Linear(inputs, outputs)), torch.randn(5, inputs)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (module(x) * module(x + 1)).mean().backward()
        optimizer.step()
    for _ in range(30):
        module(x)
    return module


def test_both_weight_norms_train_alike_and_share_checkpoints():
    newer, older = trained(parametrizations.weight_norm), trained(utils.weight_norm)
    assert torch.allclose(newer.weight.norm(dim=1), older.weight_g.flatten())
    loaded = parametrizations.weight_norm(nn.Linear(4, 3))
    loaded.load_state_dict(older.state_dict())
    assert torch.equal(remove(loaded).weight, newer.weight)
    assert torch.equal(utils.remove_weight_norm(older).weight, newer.weight)
    assert list(older.state_dict()) == list(loaded.state_dict()) == ["bias", "weight"]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(parametrizations.spectral_norm, remove), (utils.spectral_norm, utils.remove_spectral_norm)],
)
def test_spectral_norm_is_one(wrap, unwrap):
    weight = unwrap(trained(wrap)).weight.detach().numpy()
    assert np.linalg.norm(weight, 2) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("method", ["matrix_exp", "cayley", "householder"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 3), (2, 4), (4, 2)])
def test_orthogonal_survives_training_and_assignment(method, inputs, outputs):
    module = trained(partial(parametrizations.orthogonal, orthogonal_map=method), inputs, outputs)
    weight = module.weight.detach()
    np.testing.assert_allclose(np.linalg.svdvals(weight.numpy()), 1, atol=1e-5)
    module.weight = -weight
    assert torch.allclose(module.weight, -weight, atol=1e-5)
