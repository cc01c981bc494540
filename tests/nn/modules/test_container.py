from collections import OrderedDict

import pytest

import opweave as torch
from opweave import nn


@pytest.mark.parametrize("make", [lambda *items: nn.ModuleList(items), nn.Sequential])
def test_sequences_behave_as_lists(make):
    a, b, c, d = (nn.Identity() for _ in range(4))
    items = make(a, b).append(c)
    items.insert(1, d)
    assert items.pop(0) is a
    items[-1] = a
    assert list(items._modules.items()) == [("0", d), ("1", b), ("2", a)]
    assert list(items[1:] + make(c)) == [b, a, c]
    with pytest.raises(IndexError):
        items[3]
    with pytest.raises(TypeError):
        items.insert(0, "text")


def test_sequential_keeps_names_and_runs_in_order():
    layers = nn.Sequential(OrderedDict(clip=nn.ReLU(), swap=nn.Threshold(0, -4)))
    assert layers(torch.tensor([-1.0, 2.0])).tolist() == [-4, 2]
    assert layers[1:].swap is layers.swap


def test_parameter_containers_wrap_tensors():
    listed = nn.ParameterList([torch.ones(1), "text"])
    named = nn.ParameterDict({"b": torch.ones(1), "a": torch.ones(2)})
    both = nn.ModuleDict({"listed": listed, "named": named})
    assert list(dict(both.named_parameters())) == ["listed.0", "named.a", "named.b"]
    assert (listed[-1], named.popitem()[0], list(named)) == ("text", "b", ["a"])


def test_repr_nests_and_groups_repeats():
    model = nn.Sequential(nn.ModuleList([nn.Linear(1, 2), nn.Linear(1, 2), nn.ReLU(True)]))
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): ModuleList(",
        "    (0-1): 2 x Linear(in_features=1, out_features=2, bias=True)",
        "    (2): ReLU(inplace=True)",
        "  )",
        ")",
    ]
