import copy

import pytest

import opweave as torch
from opweave import nn
from opweave.nn.utils import prune


def layer(scale=1):
    linear = nn.Linear(4, 3)
    linear.weight.data = (torch.arange(12.0).view(3, 4) - 5.2) * scale
    torch.manual_seed(0)
    return linear


def mask(module):
    return " ".join("".join(map(str, row)) for row in module.weight_mask.int().tolist())


@pytest.mark.parametrize(
    ("method", "arguments", "times", "expected"),
    [
        (prune.identity, (), 2, "1111 1111 1111"),
        (prune.l1_unstructured, (0.29,), 1, "1111 0001 1111"),
        (prune.l1_unstructured, (0.5,), 2, "1000 0000 0011"),
        (prune.l1_unstructured, (1, torch.arange(12.0).view(3, 4)), 3, "0001 1111 1111"),
        (prune.ln_structured, (0.5, 2, 1), 2, "0001 0001 0001"),
        (prune.ln_structured, (1, "fro", 0), 1, "1111 0000 1111"),
        (prune.random_unstructured, (4,), 1, "1011 1010 1011"),
        (prune.random_structured, (2, 1), 1, "1100 1100 1100"),
        (prune.custom_from_mask, (torch.eye(3, 4),), 2, "1000 0100 0010"),
    ],
)
def test_masks(method, arguments, times, expected):
    module = layer()
    for _ in range(times):
        method(module, "weight", *arguments)
    assert mask(module) == expected
    assert len(module._forward_pre_hooks) == 1


def test_global_pruning_ranks_what_remains_of_all_the_tensors():
    first, second = prune.l1_unstructured(layer(), "weight", 2), layer(3)
    places = [(first, "weight"), (second, "weight")]
    prune.global_unstructured(places, prune.L1Unstructured, amount=0.4)
    assert (mask(first), mask(second)) == ("1100 0000 0011", "1111 0001 1111")


def test_pruned_weights_get_no_gradient_and_stay_zero_after_removal():
    module = layer()
    parameter = module.weight
    prune.l1_unstructured(module, "weight", 3)
    assert list(module.state_dict()) == ["bias", "weight_orig", "weight_mask"]
    assert prune.is_pruned(nn.Sequential(module))
    module(torch.ones(4)).sum().backward()
    assert torch.equal(parameter.grad, module.weight_mask)
    prune.remove(module, "weight")
    assert module.weight is parameter
    assert int((parameter == 0).sum()) == 3
    assert not prune.is_pruned(module)


@pytest.mark.parametrize(
    ("error", "method", "arguments"),
    [
        (ValueError, prune.l1_unstructured, ("weight", 13)),
        (ValueError, prune.l1_unstructured, ("weight", 1.5)),
        (TypeError, prune.l1_unstructured, ("weight", "a")),
        (AttributeError, prune.identity, ("in_features",)),
        (ValueError, prune.ln_structured, ("bias", 1, 1, 0)),
        (IndexError, prune.ln_structured, ("weight", 1, 1, 2)),
        (AssertionError, prune.custom_from_mask, ("weight", torch.ones(4))),
        (ValueError, prune.remove, ("weight",)),
    ],
)
def test_a_refusal_changes_nothing(error, method, arguments):
    module = layer()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(error):
        method(module, *arguments)
    torch.testing.assert_close(module.state_dict(), before)
    assert not prune.is_pruned(module)
