"""PyTorch's private queries of the dispatcher."""

import pytest

import opweave as torch
from opweave.compat import _C, _ops
from opweave.compat._higher_order_ops import effects
from opweave.compat._subclasses.functional_tensor import FunctionalTensorMode
from opweave.compat._subclasses.schema_check_mode import SchemaCheckMode

Key, aten = torch.DispatchKey, torch.ops.aten


def test_queries_by_name():
    assert _C._dispatch_has_kernel("aten::add.Tensor") and not _C._dispatch_has_kernel("aten::no")
    assert _C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "CPU")
    assert not _C._dispatch_has_computed_kernel_for_dispatch_key("aten::add.Tensor", Key.CUDA)
    assert _C._get_schema("aten::add", "Tensor") is aten.add._schemas["Tensor"]
    assert _C._dispatch_is_included_in_alias(Key.AutogradCPU, Key.Autograd)
    assert _C._after_autograd_keyset.highestPriorityTypeId() is Key.ADInplaceOrView
    assert _ops.resolve_key(aten.add.Tensor, Key.AutogradCPU) is Key.Autograd
    assert not effects.has_effects(aten.add.Tensor)
    with pytest.raises(RuntimeError, match="does not exist"):
        _C._dispatch_has_kernel_for_dispatch_key("aten::no", "CPU")


def test_guards_restore_the_thread_keys():
    x = torch.ones(1, requires_grad=True)
    with _C._PreserveDispatchKeyGuard():
        _C._dispatch_tls_set_dispatch_key_excluded(Key.AutogradCPU, True)
        assert not (x * 2).requires_grad
        with _C._SetExcludeDispatchKeyGuard(Key.AutogradCPU, False):
            assert (x * 2).requires_grad
    assert not _C._dispatch_tls_is_dispatch_key_excluded(Key.AutogradCPU)


def test_cached_ops_are_those_with_entries_in_the_dispatch_cache():
    op = aten.sin.default
    op.invalidate()
    _ops.reset_cached_ops()
    op(torch.ones(1))
    assert not _ops.get_cached_ops()
    assert op._get_dispatch(Key.CPU) is Key.CPU and _ops.get_cached_ops() == {op}


def test_a_schema_checker_enters_only_an_empty_pre_dispatch_stack_and_stays_on_top():
    checker, functional = SchemaCheckMode(), FunctionalTensorMode(pre_dispatch=True)
    _ops._set_mode_pre_dispatch(checker)
    _ops._set_mode_pre_dispatch(functional)
    assert _ops.mode_stack_state_for_pre_dispatch().get(1) is functional
    assert _ops._pop_mode_from_pre_dispatch() is checker
    with pytest.raises(AssertionError):
        _ops._set_mode_pre_dispatch(checker)
    assert _ops._pop_mode_from_pre_dispatch() is functional
