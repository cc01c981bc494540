import warnings

import pytest

import opweave as torch


def test_only_a_grad_that_backward_never_fills_warns():
    leaf = torch.ones(2, requires_grad=True)
    inner, kept = leaf * 2, leaf * 3
    kept.retain_grad()
    with pytest.warns(UserWarning, match="not a leaf"):
        assert inner.grad is None
    with warnings.catch_warnings(action="error"):
        assert leaf.grad is kept.grad is torch.ones(1).grad is None
        torch.compile(lambda x: x * inner)(kept).sum().backward()
        inner.grad = torch.ones(2)
        assert inner.grad.tolist() == [1, 1]
