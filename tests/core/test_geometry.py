import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opweave as torch
from opweave.core import geometry

shapes = st.lists(st.integers(0, 4), max_size=4).map(tuple)
quick = settings(max_examples=200, deadline=None, derandomize=True)


@quick
@given(shapes, shapes)
def test_broadcasting_agrees_with_numpy(first, second):
    try:
        expected = np.broadcast_shapes(first, second)
    except ValueError:
        with pytest.raises(RuntimeError, match="must match"):
            geometry.broadcast_shapes(first, second)
    else:
        assert geometry.broadcast_shapes(first, second) == expected


@quick
@given(st.data())
def test_a_view_exists_exactly_when_numpy_needs_no_copy(data):
    array = np.arange(48).reshape(2, 4, 1, 6).transpose(data.draw(st.permutations(range(4))))
    array = array[tuple(slice(None, None, data.draw(st.integers(1, 2))) for _ in range(4))]
    shape = [1, 1, 1]
    for factor in (2, 2, 2, 2, 3):
        if array.size % (np.prod(shape) * factor) == 0:
            shape[data.draw(st.integers(0, 2))] *= factor
    tensor, expected = torch.from_numpy(array), array.reshape(shape)
    assert tensor.reshape(shape).tolist() == expected.tolist()
    strides = geometry.reshaped_strides(array.shape, tensor.stride(), tuple(shape))
    assert (strides is not None) == np.may_share_memory(array, expected)


def test_size_stays_a_size_of_integers():
    size = torch.zeros(2, 3, 4).shape
    assert repr(torch.Size([1]) + size[:1] + size[1:]) == "torch.Size([1, 2, 3, 4])"
    assert size.numel() == 24 and torch.Size([torch.tensor(2), np.int8(3)]) == (2, 3)
    with pytest.raises(TypeError):
        torch.Size([1.5])


@pytest.mark.parametrize("size", [(-1,), (1 << 40, 1 << 40), (1 << 55,), (1,) * 65])
def test_impossible_sizes_raise(size):
    with pytest.raises(RuntimeError):
        torch.empty(size)
