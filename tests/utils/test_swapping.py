import weakref

import pytest

import opweave as torch
from opweave.utils import swap_tensors


def test_views_stay_with_their_data():
    first, second = torch.zeros(2), torch.ones(2)
    view = first[1:]
    swap_tensors(first, second)
    view.copy_(source := torch.full((1,), 5.0, requires_grad=True))
    assert (first.tolist(), first.requires_grad, second.tolist()) == ([1, 1], False, [0, 5])
    assert torch.autograd.grad(second.sum(), source)[0].tolist() == [1]


def test_a_graph_or_a_weak_reference_is_not_misled():
    factor = torch.zeros(2)
    loss = (torch.ones(2, requires_grad=True) * factor).sum()
    swap_tensors(factor, torch.ones(2))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    reference = weakref.ref(factor)
    with pytest.raises(RuntimeError, match="weak reference"):
        swap_tensors(reference(), torch.ones(2))
