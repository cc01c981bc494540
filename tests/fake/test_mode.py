import copy

import pytest

import opweave as torch
from opweave import nn
from opweave.core.dispatch.higher_order import HigherOrderOperator
from opweave.core.symbolic import ShapeEnv
from opweave.fake import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)


def test_from_tensor_keeps_identity_aliases_layout_and_roles():
    mode, base, weight = FakeTensorMode(), torch.zeros(4, 6), nn.Parameter(torch.ones(2))
    whole, part = mode.from_tensor(base), mode.from_tensor(base.t()[1::2])
    assert mode.from_tensor(base) is whole and part.untyped_storage() is whole.untyped_storage()
    assert (part.shape, part.stride(), part.storage_offset()) == ((3, 4), (2, 6), 1)
    part.add_(1)
    assert (whole._version, base._version) == (1, 0)
    fake = mode.from_tensor(weight)
    assert isinstance(fake, nn.Parameter) and not isinstance(whole, nn.Parameter)
    (fake * 2).sum().backward()
    assert isinstance(fake.grad, FakeTensor) and weight.grad is None


def test_symbolic_sizes_keep_the_order_in_memory():
    mode = FakeTensorMode(shape_env=(env := ShapeEnv()))
    fake = mode.from_tensor(torch.zeros(1, 3, 2).transpose(1, 2))
    assert repr(fake) == "FakeTensor(..., size=(s0, s1, s2), dtype=torch.float32)"
    assert fake.transpose(1, 2).is_contiguous() and not env.guards
    chosen = mode.from_tensor(torch.zeros(5, 3), sizes=[env.create_size(5, "batch"), 3])
    assert str(chosen.flatten().shape[0]) == "3*batch"
    with pytest.raises(ValueError, match="don't describe"):
        mode.from_tensor(torch.zeros(5, 3), sizes=[5, 4])


def test_a_model_that_would_not_fit_in_memory():
    with FakeTensorMode():
        layer = copy.deepcopy(nn.Linear(1 << 20, 1 << 20))
        result = layer(torch.randn(8, 1 << 20))
        result.sum().backward()
        assert torch.zeros(2, device="meta").is_meta
    assert (result.shape, result.device.type) == ((8, 1 << 20), "cpu")
    assert layer.weight.grad.shape == layer.weight.shape
    assert type(torch.zeros(1)) is torch.Tensor and isinstance(result.new_zeros(1), FakeTensor)


def test_changes_of_window_leave_a_fake():
    with FakeTensorMode():
        x = torch.zeros(2, 3).t_().unsqueeze_(0)
        out = torch.add(x, 1, out=torch.empty(0))
    assert [(t.shape, t.device.type) for t in (x + x, out + out)] == [((1, 3, 2), "cpu")] * 2


def test_constants_are_known_until_something_unknown_is_written():
    with FakeTensorMode():
        x = torch.tensor([1, 2, 3])
        x[1:].mul_(10)
        assert (x + 1).tolist() == [2, 21, 31]
        x[0].copy_(torch.randn(()))
        with pytest.raises(DataDependentOutputException):
            x[2].item()
        with pytest.raises(DynamicOutputShapeException):
            x.nonzero()


def test_what_depends_on_data_gets_a_symbol():
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.randn(4)
        assert repr(x.nonzero().shape) == "torch.Size([u0, 1])"
        kinds = [type(each.item()) for each in (x[0], x[0].long(), x[0] > 0)]
    assert kinds == [torch.SymFloat, torch.SymInt, torch.SymBool]


def test_real_tensors_and_other_modes_are_refused_unless_allowed():
    real = torch.ones(2)
    strict, lenient = FakeTensorMode(), FakeTensorMode(allow_non_fake_inputs=True)
    with pytest.raises(AssertionError, match="real tensor"):
        strict.from_tensor(real) + real
    with pytest.raises(AssertionError, match="different modes"):
        strict.from_tensor(real) + lenient.from_tensor(real)
    with lenient:
        assert isinstance(real * 2, FakeTensor) and real.add_(1) is real
    assert real.tolist() == [1, 1]


def test_custom_operators_run_their_fake_rule_on_cpu_tensors(lib):
    lib.define("head(Tensor x) -> Tensor")
    lib.impl("head", lambda x: x[:1].clone(), "CPU")
    head, devices = getattr(torch.ops, lib.ns).head, []
    x = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.ones(3))
    with pytest.raises(NotImplementedError, match="no fake rule"):
        head(x)

    @torch.library.register_fake(f"{lib.ns}::head", lib=lib)
    def _(x):
        devices.append(x.device.type)
        return torch.empty(torch.library.get_ctx().new_dynamic_size())

    assert repr(head(x)) == "FakeTensor(..., size=(u0,), dtype=torch.float32)"
    assert devices == ["cpu"]


def test_a_higher_order_operator_uses_its_rule_for_the_mode(lib):
    op = HigherOrderOperator(lib.ns)
    op.fallthrough(torch.DispatchKey.Autograd)
    op.py_impl(FakeTensorMode)(lambda mode, x: (mode, torch.empty(7)))
    mode = FakeTensorMode()
    found, result = op(mode.from_tensor(torch.ones(1)))
    assert found is mode and mode.is_our_fake(result)
