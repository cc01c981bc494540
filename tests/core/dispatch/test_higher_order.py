from contextlib import nullcontext

import pytest

import opweave as torch
from opweave.compat._ops import HigherOrderOperator, _higher_order_ops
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


def test_an_autograd_rule_runs_only_where_a_gradient_is_needed():
    op, x = Hop(), torch.ones(1, requires_grad=True)
    op.py_impl(Key.CompositeExplicitAutograd)(lambda xs: xs[0] * 2)
    op.py_autograd_impl(lambda xs: xs[0] * 3)
    assert (op([x]).item(), op([x.detach()]).item(), op(xs=[x]).requires_grad) == (3, 2, True)
    with torch.no_grad():
        assert op([x]).item() == 2


def test_an_operator_may_declare_that_it_writes_in_training():
    op = HigherOrderOperator(fresh_name(), supports_training_input_mutation=True)
    assert op._supports_training_input_mutation and _higher_order_ops[op.name()] is op
    with pytest.raises(NotImplementedError, match="gen_schema"):
        op.gen_schema()


def test_tags_that_passes_select_by():
    chosen = [aten.relu.default, aten.relu.out, aten.add.Tensor, aten.linear.default]
    assert [torch.Tag.core in op.tags for op in chosen] == [True, False, True, False]
    chosen = [aten.view_copy.default, aten.view.default, aten.select_copy.int]
    assert [torch.Tag.view_copy in op.tags for op in chosen] == [True, False, True]


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_functionalize_rule_records_a_write(is_inside):
    double, captured = plain_hop(lambda x: x.mul_(2)), torch.ones(1)

    @double.py_functionalize_impl
    def _(ctx, x):
        plain = ctx.unwrap_tensors(x)
        with ctx.redispatch_to_next():
            value = plain * 2
        with ctx.redispatch_to_next() if is_inside else nullcontext():
            ctx.replace(x, value)
            ctx.commit_update(x)
            ctx.sync(x)

    def function(x):
        y = x.clone()
        for each in (y[:2], x, captured, y[1:]):
            double(each)
        return y

    assert torch.func.functionalize(function)(x := torch.ones(3)).tolist() == [2, 4, 2]
    assert (x.tolist(), captured.item()) == ([2, 2, 2], 2)


def test_a_packet_lists_its_overload_objects():
    assert aten.relu.op_overloads() == [getattr(aten.relu, name) for name in aten.relu.overloads()]
