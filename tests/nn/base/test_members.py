import copy
import pickle

import pytest

import opweave as torch
from opweave import nn
from opweave.nn.modules.module import register_module_parameter_registration_hook


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))
        self.inner = nn.Linear(2, 2)
        self.count = nn.Buffer(torch.zeros(1), persistent=False)


def test_assignment_registers_by_kind():
    net = Net()
    tables = net._parameters, net._modules, net._buffers, net._non_persistent_buffers_set
    assert [list(table) for table in tables] == [["scale"], ["inner"], ["count"], ["count"]]
    net.count = torch.ones(1)
    assert net._buffers["count"].item() == 1
    assert "count" not in net.state_dict()
    net.scale = None
    assert net._parameters == {"scale": None}
    del net.inner
    assert not hasattr(net, "inner")
    assert "inner" not in dir(net)


def test_direct_writes_to_the_tables_are_seen():
    net = Net()
    net._parameters["scale"] = replacement = torch.zeros(2)
    assert net.scale is replacement
    net._buffers["scale"] = net._parameters.pop("scale")
    assert net.scale is replacement
    net._modules = {"other": (other := nn.ReLU())}
    assert net.other is other
    assert not hasattr(net, "inner")


def test_members_leave_classes_and_subclasses_as_they_were():
    Net()
    assert not hasattr(Net, "scale")

    class Mixin:
        inner = "from the mixin"

    class Intercepting(Net):
        def __getattr__(self, name):
            found = super().__getattr__(name)
            return "intercepted" if name == "scale" else found

    assert Intercepting().scale == "intercepted"
    assert type("Mixed", (Net, Mixin), {})().inner == "from the mixin"


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (TypeError, lambda net: setattr(net, "scale", torch.ones(2))),
        (TypeError, lambda net: setattr(net, "inner", 3)),
        (TypeError, lambda net: net.register_buffer("new", [1])),
        (KeyError, lambda net: net.register_buffer("a.b", None)),
        (KeyError, lambda net: net.register_parameter("training", None)),
        (AttributeError, lambda net: setattr(Net.__new__(Net), "early", nn.ReLU())),
        (AttributeError, lambda net: net.get_submodule("scale")),
        (AttributeError, lambda net: net.set_submodule("absent", nn.ReLU(), strict=True)),
    ],
)
def test_bad_members_are_refused(error, action):
    net = Net()
    with pytest.raises(error):
        action(net)
    assert list(net.state_dict()) == ["scale", "inner.weight", "inner.bias"]


def test_registration_hooks_may_replace():
    with register_module_parameter_registration_hook(lambda _, name, p: nn.Parameter(p * 3)):
        assert Net().scale.tolist() == [3, 3]
    assert Net().scale.tolist() == [1, 1]


def test_shared_members_are_listed_once():
    net = Net()
    net.again = net.inner
    assert [name for name, _ in net.named_modules()] == ["", "inner"]
    assert len(list(net.parameters())) == 3
    assert len(list(net.named_parameters(remove_duplicate=False))) == 5
    assert net.get_parameter("again.bias") is net.inner.bias


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_keep_ties_and_share_nothing(duplicate):
    net = Net().eval()
    net.inner.bias = net.scale
    net.scale.note = "kept"
    twin = duplicate(net)
    net.scale.data.zero_()
    assert twin.inner.bias is twin.scale
    assert (type(twin.scale), twin.scale.tolist(), twin.scale.note) == (
        nn.Parameter,
        [1, 1],
        "kept",
    )
    assert twin.scale.requires_grad
    assert not twin.inner.training


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda inner: nn.ModuleList([inner])])
def test_a_deep_model_prints_and_is_walked(wrap):
    model = nn.Linear(1, 1)
    for _ in range(250):
        model = wrap(model)
    assert repr(model).count("\n") == 500
    model.load_state_dict(model.eval().double().apply(id).state_dict())
    assert [each.dtype for each in model.parameters()] == [torch.float64] * 2
