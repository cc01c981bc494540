import array

import numpy as np
import pytest

import opweave as torch


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        ([], torch.float32, []),
        ([True], torch.bool, [True]),
        ([[1], [True]], torch.int64, [[1], [1]]),
        ((1, 2.5), torch.float32, [1, 2.5]),
        ([1j], torch.complex64, [1j]),
        ([np.float64(1), 2], torch.float64, [1, 2]),
        ([torch.tensor(1), torch.tensor([2])], torch.int64, [1, 2]),
        (np.array([1, 2], ">i2")[::-1], torch.int16, [2, 1]),
    ],
)
def test_tensor_infers_the_dtype(data, dtype, values):
    assert (torch.tensor(data).dtype, torch.tensor(data).tolist()) == (dtype, values)


def test_tensor_refuses_bad_data():
    endless = []
    endless.append(endless)
    for error, data in [
        (ValueError, [[1], [1, 2]]),
        (ValueError, endless),
        (TypeError, "a"),
        (RuntimeError, [None]),
        (RuntimeError, [1 << 70]),
    ]:
        with pytest.raises(error):
            torch.tensor(data)


def test_what_shares_memory():
    source = np.zeros(2)
    shared = [torch.as_tensor(source), torch.asarray(source, copy=False)]
    copied = [
        torch.tensor(source),
        torch.as_tensor(source, torch.float32),
        torch.asarray(source, copy=True),
    ]
    source[0] = 1
    assert [each[0].item() for each in shared + copied] == [1, 1, 0, 0, 0]


def test_asarray_reads_storages_and_buffers_as_raw_elements():
    storage = torch.tensor([1.0, 2.0]).untyped_storage()
    assert torch.asarray(storage[4:], dtype=torch.uint8).view(torch.float32).tolist() == [2]
    assert torch.asarray(storage[4:4], dtype=torch.uint8, device="cpu").shape == (0,)
    assert torch.asarray(array.array("f", [3])).tolist() == [3]
    with pytest.raises(ValueError, match="whole number"):
        torch.asarray(storage[1:])


def test_asarray_honours_copy_and_requires_grad():
    leaf = torch.ones(2, requires_grad=True)
    assert torch.asarray(leaf) is leaf
    assert not torch.asarray(leaf, requires_grad=False).requires_grad and leaf.requires_grad
    for data in (leaf, [1.0]):
        with pytest.raises(ValueError):
            torch.asarray(data, dtype=torch.float64, copy=False)


def test_numbers_saturate_in_a_float_without_infinity():
    made = torch.tensor([1000.0, -float("inf"), 2], dtype=torch.float8_e4m3fn)
    assert made.float().tolist() == [448, -448, 2]
