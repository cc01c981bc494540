from fractions import Fraction

import numpy as np
import pytest

import opweave as torch


def test_tensor_constructor():
    assert torch.Tensor().shape == (0,)
    assert torch.Tensor(2, 3).shape == torch.Tensor(torch.Size([2, 3])).shape == (2, 3)
    assert (torch.Tensor((2, 3)).tolist(), torch.Tensor([2]).dtype) == ([2, 3], torch.float32)
    source = torch.tensor([1])
    torch.Tensor(source).zero_()
    assert source.tolist() == [0]
    with pytest.raises(TypeError, match="float"):
        torch.Tensor(2.5)


def test_subclasses_construct_their_own_class():
    class Marked(torch.Tensor):
        pass

    leaf = torch.ones(2, requires_grad=True)
    assert type(Marked([1, 2])) is type(Marked(leaf)) is Marked
    Marked(leaf).sum().backward()
    assert leaf.grad.tolist() == [1, 1]


def test_typed_classes():
    tensor = torch.LongTensor([1.5])
    assert (tensor.tolist(), tensor.type()) == ([1], "torch.LongTensor")
    assert isinstance(tensor, torch.LongTensor | None)
    assert not isinstance(tensor, torch.FloatTensor)
    for kind in (torch.HalfTensor, "torch.HalfTensor", torch.half):
        assert tensor.type(kind).dtype is torch.half
    with pytest.raises(ValueError, match="cuda"):
        tensor.type("torch.cuda.FloatTensor")
    with pytest.raises(TypeError):
        torch.FloatTensor(tensor)


def test_new_follows_the_tensor():
    tensor = torch.ones(1, dtype=torch.int8, device="meta")
    for made in (tensor.new(2), tensor.new([1, 2]), tensor.new_tensor([1.5, 2])):
        assert (made.shape, made.dtype, made.is_meta) == ((2,), torch.int8, True)


def test_the_default_tensor_type_is_the_default_dtype():
    try:
        torch.set_default_tensor_type("torch.DoubleTensor")
        assert torch.typename(torch.ones(1)) == "torch.DoubleTensor"
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    for refused in (torch.LongTensor, "torch.cuda.FloatTensor"):
        with pytest.raises(TypeError):
            torch.set_default_tensor_type(refused)
    assert [torch.typename(x) for x in (3, list, Fraction)] == ["int", "list", "fractions.Fraction"]


@pytest.mark.parametrize("make", [torch.Tensor, torch.FloatTensor, torch.ones(1).new])
def test_an_array_of_the_same_dtype_is_shared(make):
    same, other = np.zeros(2, np.float32), np.zeros(2)
    make(same)[0] = make(other)[0] = 5
    assert (same.tolist(), other.tolist()) == ([5, 0], [0, 0])
