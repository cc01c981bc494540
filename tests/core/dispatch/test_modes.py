import threading

import pytest

import opweave as torch
from opweave.compat import _ops
from opweave.core.dispatch.modes import ModeKey
from opweave.utils._pytree import tree_map_only
from tests.core.dispatch.support import Key, Recorder

aten = torch.ops.aten


class Boxed(torch.Tensor):
    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Boxed, lambda box: box.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, Boxed, func(*args, **kwargs))


def early(log, role=None):
    mode = Recorder(log)
    mode._dispatch_key, mode._mode_key = Key.PreDispatch, role
    return mode


def test_modes_run_innermost_first_and_see_overloads():
    x, labels, ops = torch.ones(2), [], []
    with Recorder(labels, "outer"), Recorder(labels, "inner"), Recorder(ops):
        y = x + x
    assert (labels, ops, y.tolist()) == (["inner", "outer"], [aten.add.Tensor], [2, 2])


def test_a_mode_sees_the_backward_pass_and_only_its_own_thread():
    x, log = torch.ones(2, requires_grad=True), []
    loss = (-x).sum()
    with Recorder(log):
        other = threading.Thread(target=torch.exp, args=(x,))
        other.start()
        other.join()
        loss.backward()
    assert aten.neg.default in log and aten.exp.default not in log


def test_a_wrapper_subclass_computes_and_differentiates():
    box = Boxed(torch.tensor([1.0, 2.0])).requires_grad_()
    (box * box).sum().backward()
    assert type(box.grad) is Boxed and box.grad.inner.tolist() == [2, 4]
    plain = Boxed(torch.zeros(2))
    assert plain.add_(1) is plain and plain.inner.tolist() == [1, 1] and plain._version == 1


def test_pre_dispatch_sees_composites_whole():
    x, before, after = torch.ones(2, 2), [], []
    with early(before), Recorder(after):
        x.reshape(4)
    assert (before, after) == ([aten.reshape.default], [aten.view.default])


def test_pre_dispatch_stack_has_one_slot_for_each_role():
    functional, proxy = early([], ModeKey.FUNCTIONAL), early([], ModeKey.PROXY)
    with functional, proxy:
        assert _ops._get_current_dispatch_mode_pre_dispatch() is functional
        for extra in (early([], ModeKey.PROXY), early([])):
            with pytest.raises(AssertionError):
                _ops._set_mode_pre_dispatch(extra)
    with pytest.raises(AssertionError):
        _ops._pop_mode_from_pre_dispatch()
