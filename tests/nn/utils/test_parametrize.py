import copy

import pytest

import opweave as torch
from opweave import nn
from opweave.nn.utils import parametrize


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x

    def right_inverse(self, x):
        return x / 2


def layer(*parametrizations):
    module = nn.Linear(1, 1)
    nn.init.constant_(module.weight, 3)
    for each in parametrizations:
        parametrize.register_parametrization(module, "weight", each)
    return module


def test_the_original_is_trained_and_keeps_its_identity():
    module = layer()
    original = module.weight
    parametrize.register_parametrization(module, "weight", Doubled())
    assert (module.weight.item(), original.item()) == (3, 1.5)
    assert list(module.state_dict()) == ["bias", "parametrizations.weight.original"]
    module(torch.ones(1)).backward()
    assert original.grad == 2
    module.weight = torch.full((1, 1), 8.0)
    parametrize.remove_parametrizations(module, "weight", leave_parametrized=False)
    assert (type(module), module.weight is original, original.item()) == (nn.Linear, True, 4)


def test_chains_and_caching():
    module = layer(Doubled(), Doubled())
    assert module.weight == 6
    with parametrize.cached():
        assert module.weight is module.weight
    assert module.weight is not module.weight


def test_a_copy_is_independent():
    module = layer(Doubled())
    twin = copy.deepcopy(module)
    parametrize.register_parametrization(twin, "bias", Doubled())
    parametrize.remove_parametrizations(twin, "weight")
    assert module.weight == twin.weight == 3
    assert isinstance(module.bias, nn.Parameter)
    assert parametrize.is_parametrized(module, "weight")


def test_transfer_shares_the_original():
    source, target = layer(Doubled()), nn.Linear(1, 1)
    parametrize.transfer_parametrizations_and_params(source, target)
    source.weight = torch.full((1, 1), 5.0)
    assert target.weight == 5


def test_a_refused_parametrization_loses_nothing():
    class Flattened(Doubled):
        def forward(self, x):
            return x.flatten()

    module = layer()
    with pytest.raises(ValueError, match="dtype or shape"):
        parametrize.register_parametrization(module, "weight", Flattened())
    assert (type(module), module.weight.item()) == (nn.Linear, 3)
