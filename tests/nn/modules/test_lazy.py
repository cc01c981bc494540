import copy
import pickle

import pytest

import opweave
from opweave import nn

CASES = [
    ("Linear", (3,), (2, 4)),
    ("Conv1d", (2, 3), (4, 5)),
    ("Conv2d", (6, 2, 1, 0, 1, 2), (2, 4, 3, 3)),
    ("ConvTranspose2d", (2, 2), (2, 4, 3, 3)),
    ("BatchNorm1d", (), (3, 4)),
    ("InstanceNorm2d", (1e-5, 0.1, True, True), (4, 3, 3)),
]


@pytest.mark.parametrize(("name", "args", "shape"), CASES)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_lazy_layer_becomes_the_ordinary_one(name, args, shape, clone):
    input = opweave.randn(shape).double()
    opweave.manual_seed(0)
    ordinary = getattr(nn, name)(4, *args, dtype=opweave.float64)
    opweave.manual_seed(0)
    lazy = clone(getattr(nn, f"Lazy{name}")(*args).double())
    weight = lazy.weight
    lazy.forward = lambda input: input
    lazy(input)
    for key, expected in ordinary.state_dict().items():
        assert lazy.state_dict()[key].equal(expected)
    assert repr(lazy) == repr(ordinary)
    assert lazy.weight is weight
    assert type(weight) is nn.Parameter
    assert weight.requires_grad
    assert not lazy._forward_pre_hooks


def test_loading_gives_shapes():
    source, lazy = nn.Linear(4, 3), nn.LazyLinear(3)
    lazy.load_state_dict(nn.LazyLinear(3).state_dict())
    assert lazy.has_uninitialized_params()
    lazy.load_state_dict(source.state_dict())
    assert lazy(opweave.ones(4)).equal(source(opweave.ones(4)))
    assert lazy.in_features == 4


def test_an_optimizer_made_early_sees_the_gradients():
    lazy = nn.LazyLinear(1)
    weight, _ = lazy.parameters()
    lazy(opweave.ones(2)).backward()
    assert weight.grad.tolist() == [[1, 1]]


def test_a_tensor_without_a_shape_refuses_use():
    weight = nn.LazyLinear(3).to("meta").weight
    assert repr(weight) == "<UninitializedParameter>"
    with pytest.raises(ValueError, match="call its module once"):
        weight + 1
    with pytest.raises(RuntimeError, match="shape"):
        _ = weight.shape
