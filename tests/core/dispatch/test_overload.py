import copy

import pytest

import opweave as torch
from opweave.compat._dispatch.python import enable_python_dispatcher
from tests.core.dispatch.support import Key, define, fresh_name

aten = torch.ops.aten


def test_overload_and_packet_describe_themselves():
    op = aten.add.Tensor
    assert (str(op), op.name(), op.__name__) == (
        "aten.add.Tensor",
        "aten::add.Tensor",
        "add.Tensor",
    )
    assert repr(op) == "<OpOverload(op='aten.add', overload='Tensor')>"
    assert repr(aten.add) == "<OpOverloadPacket(op='aten.add')>"
    assert (op.namespace, aten.relu.default.name()) == ("aten", "aten::relu")
    assert op.overloadpacket is aten.add
    assert copy.deepcopy(op) is op and copy.deepcopy(aten.add) is aten.add
    assert {"Tensor", "Scalar", "out"} <= set(aten.add.overloads())
    assert [a.name for a in op._schema.arguments] == ["self", "other", "alpha"]
    assert torch.Tag.pointwise in op.tags


def test_is_view_follows_alias_annotations():
    assert aten.view.default.is_view and aten.transpose.int.is_view
    assert not aten.add.Tensor.is_view and not aten.add_.Tensor.is_view


def test_packet_matches_arguments_including_self_keyword():
    x = torch.tensor([1.0, 2.0])
    assert aten.add(x, x, alpha=2).tolist() == [3, 6]
    assert aten.add.Tensor(self=x, other=x).tolist() == [2, 4]
    assert aten.max(x).item() == 2
    assert [t.item() for t in aten.max(x, 0)] == [2, 1]
    with pytest.raises(RuntimeError):
        aten.add(x, "two")


def test_namespace_binds_lazily_and_sees_later_overloads(lib):
    namespace = getattr(torch.ops, lib.ns)
    assert not hasattr(namespace, "grow")
    packet = define(lib, "grow(Tensor x) -> Tensor", lambda x: x + 1)
    assert list(namespace) == ["grow"] and lib.ns in list(torch.ops)
    assert not hasattr(packet, "by")
    assert define(lib, "grow.by(Tensor x, int n) -> Tensor", torch.add) is packet
    assert packet.overloads() == ["default", "by"]
    assert (packet(torch.ones(1)).item(), packet(torch.ones(1), 5).item()) == (2, 6)


def test_decompose_uses_only_the_implicit_composite(lib):
    opaque = define(lib, "opaque(Tensor x) -> Tensor", torch.neg).default
    lib.define("square(Tensor x) -> Tensor")
    lib.impl("square", lambda x: x * x, "CompositeImplicitAutograd")
    square = getattr(torch.ops, lib.ns).square.default
    x = torch.tensor(3.0, requires_grad=True)
    assert square.decompose(x).item() == 9
    assert torch.autograd.grad(square(x), x)[0].item() == 6
    assert opaque.decompose(x) is NotImplemented
    assert opaque.has_kernel_for_dispatch_key(Key.CPU)
    assert not opaque.has_kernel_for_dispatch_key(Key.CUDA)


def test_redispatch_starts_from_the_given_keys(lib):
    op = define(lib, "pick(Tensor x) -> Tensor", lambda x: x + 1).default
    lib.impl("pick", lambda x: x + 100, "AutogradCPU")
    x = torch.zeros(1)
    assert op(x).item() == 100
    assert op.redispatch(torch._C.DispatchKeySet(Key.CPU), x).item() == 1


def test_py_impl_on_an_overload_under_the_python_dispatcher(lib):
    op = define(lib, "shift(Tensor x) -> Tensor", lambda x: x + 1).default
    x = torch.zeros(1)
    with enable_python_dispatcher():
        assert op(x).item() == 1
        op.py_impl(Key.CPU)(lambda x: x + 2)
        assert op(x).item() == 2
    assert op(x).item() == 1


def test_import_module_runs_registrations(tmp_path, monkeypatch):
    name = fresh_name()
    (tmp_path / f"{name}.py").write_text(
        "import opweave as torch\n"
        f"lib = torch.library.Library({name!r}, 'DEF')\n"
        "lib.define('flip_sign(Tensor x) -> Tensor')\n"
        "lib.impl('flip_sign', torch.neg, 'CPU')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    torch.ops.import_module(name)
    assert getattr(torch.ops, name).flip_sign(torch.ones(1)).item() == -1
