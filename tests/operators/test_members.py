import pytest

import opweave as torch


def test_python_functions_apply_in_place():
    tensor = torch.tensor([[1, 2], [3, 4]])
    tensor.t().apply_(lambda x: x * 2)
    assert tensor.tolist() == [[2, 4], [6, 8]]
    assert tensor.map_(torch.tensor([3, 7]), max).tolist() == [[3, 7], [6, 8]]
    with pytest.raises(RuntimeError, match="detach"):
        torch.ones(1, requires_grad=True).apply_(abs)


def test_layout_questions():
    tensor = torch.empty(2, 1, 4, 5, memory_format=torch.channels_last)
    assert tensor.dim_order() == (0, 2, 3, 1)
    assert tensor.is_set_to(tensor.detach()) and not tensor.is_set_to(tensor[1:])
    assert not tensor.is_pinned()
    with pytest.raises(RuntimeError, match="accelerator"):
        tensor.pin_memory()


def test_every_tensor_is_dense():
    tensor = torch.ones(2, 3)
    assert (tensor.dense_dim(), tensor.sparse_dim()) == (2, 0)
    assert tensor.to_dense() is tensor
    assert tensor.to_dense(torch.float64).dtype is torch.float64
