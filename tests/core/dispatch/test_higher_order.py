import pytest

import opweave as torch
from opweave.compat._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from opweave.core.state import changed_keys
from tests.core.dispatch.support import Hop, Key, Recorder, fresh_name, plain_hop

aten = torch.ops.aten


def test_py_impl_rejects_duplicates_and_the_python_key():
    op = Hop()
    assert op.py_impl(Key.CPU)(torch.neg) is torch.neg
    op.py_impl(Recorder)(torch.neg)
    with pytest.raises(RuntimeError):
        op.py_impl(Key.CPU)(torch.abs)
    for taken in (Recorder, Key.Python):
        with pytest.raises((AssertionError, RuntimeError)):
            op.py_impl(taken)(torch.abs)
    assert op.py_kernels == {Key.CPU: torch.neg}


def test_registration_invalidates_the_cache():
    op, x = Hop(), torch.zeros(1)
    op.fallthrough(Key.AutogradCPU)
    op.py_impl(Key.CompositeExplicitAutograd)(lambda x: x + 1)
    assert op(x).item() == 1
    op.py_impl(Key.CPU)(lambda x: x + 2)
    assert op(x).item() == 2


def test_is_published_and_finds_nested_tensors():
    op = plain_hop(lambda fn, tree: fn(tree["x"][0]))
    assert getattr(torch.ops.higher_order, op.name()) is op
    assert (op.namespace, str(op)) == ("higher_order", op.name())
    assert not hasattr(torch.ops.higher_order, fresh_name())
    assert op(torch.neg, {"x": [torch.ones(1)]}).item() == -1


def test_registration_cancels_a_fallthrough():
    op, x = plain_hop(lambda x: x + 1), torch.zeros(1)
    assert op(x).item() == 1
    op.py_impl(Key.AutogradCPU)(lambda x: x + 10)
    assert op(x).item() == 10


def test_mode_rule_runs_with_its_mode_popped():
    op, x, log = plain_hop(lambda x: x + 1), torch.ones(1), []
    with Recorder(log), pytest.raises((AssertionError, NotImplementedError)):
        op(x)
    op.py_impl(Recorder)(lambda mode, x: (mode, op(x) * 10))
    with Recorder(log) as active:
        mode, y = op(x)
    assert mode is active and y.item() == 20 and log == []


def test_defers_to_torch_function():
    class Intercepting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func, args[1]

    op = plain_hop(torch.add)
    assert op(torch.ones(1).as_subclass(Intercepting), 5) == (op, 5)


def test_transform_rule_receives_the_interpreter():
    op = plain_hop(torch.neg)

    @op.py_impl(torch._C._functorch.TransformType.Vmap)
    def _(interpreter, x):
        return x * interpreter.batch_size()

    assert torch.func.vmap(op)(torch.ones(3)).tolist() == [3, 3, 3]
    assert op(torch.ones(1)).item() == -1


def test_functionalize_rule_unwraps_and_rewraps():
    op, seen = plain_hop(lambda x: x * 2), []

    @op.py_functionalize_impl
    def _(ctx, x):
        plain = ctx.unwrap_tensors(x)
        with ctx.redispatch_to_next():
            seen.append(plain.tolist())
            return ctx.wrap_tensors(op(plain))

    functional = torch.func.functionalize(lambda x: op(x.clone().add_(1)))
    assert functional(torch.ones(2)).tolist() == [4, 4]
    assert seen == [[2, 2]]


def test_a_functionalize_rule_fills_three_tables_and_runs_once_however_it_is_reached():
    op, calls, x = plain_hop(lambda x: x + 1), [], torch.zeros(1)

    @op.py_functionalize_impl
    def rule(ctx, x):
        calls.append(ctx)
        plain = ctx.unwrap_tensors(x)
        with ctx.redispatch_to_next():
            return ctx.wrap_tensors(op(plain))

    assert list(op.python_key_table) == [FunctionalTensorMode]
    assert Key.Functionalize in op.py_kernels and len(op.functorch_table) == 1
    with FunctionalTensorMode():
        by_mode = op(FunctionalTensor.to_functional(x.clone()))
    with changed_keys(include=Key.Functionalize.bit):
        by_key = op(x)
    by_transform = torch.func.functionalize(op)(x)
    assert [y.item() for y in (by_mode.from_functional(), by_key, by_transform)] == [1, 1, 1]
    assert len(calls) == 3
    with pytest.raises(RuntimeError):
        op.py_functionalize_impl(rule)


@pytest.mark.parametrize("target", ["CPU", 3, int])
def test_py_impl_refuses_what_could_never_be_dispatched_on(target):
    with pytest.raises(AssertionError, match="a rule is for"):
        Hop().py_impl(target)(torch.neg)
