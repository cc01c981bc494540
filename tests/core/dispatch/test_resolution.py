import pytest

import opweave as torch
from opweave.core.dispatch.resolution import resolve_key
from tests.core.dispatch.support import Key, hop_with

aten = torch.ops.aten


def test_resolve_key_order_for_backend_keys():
    order = [
        Key.CPU,
        Key.CompositeExplicitAutogradNonFunctional,
        Key.CompositeExplicitAutograd,
        Key.CompositeImplicitAutograd,
    ]
    for start, winner in enumerate(order):
        assert resolve_key(hop_with(*order[start:]), Key.CPU) == winner
    with pytest.raises(NotImplementedError):
        resolve_key(hop_with(Key.CUDA), Key.CPU)


def test_resolve_key_backend_kernel_hides_implicit_composite():
    implicit = Key.CompositeImplicitAutograd
    op = hop_with(implicit, Key.Autograd, Key.CPU)
    assert resolve_key(op, Key.AutogradCPU) == Key.Autograd
    assert resolve_key(op, Key.AutogradCUDA) == implicit
    op.py_impl(Key.CompositeExplicitAutograd)(torch.neg)
    assert resolve_key(op, Key.AutogradCUDA) == Key.Autograd


def test_resolve_key_rejects_ambiguous_autograd_other():
    implicit = Key.CompositeImplicitAutograd
    assert resolve_key(hop_with(implicit), Key.AutogradOther) == implicit
    with pytest.raises(RuntimeError):
        resolve_key(hop_with(implicit, Key.SparseCPU), Key.AutogradOther)
