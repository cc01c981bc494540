import pytest

import opweave as torch


def test_arange_truncates_its_arguments_for_integer_dtypes():
    assert torch.arange(0, 2.5, dtype=torch.int64).tolist() == [0, 1]
    assert torch.arange(0, 2.5, dtype=torch.int32).tolist() == [0, 1, 2]
    assert torch.arange(254, 257, dtype=torch.uint8).tolist() == [254, 255, 0]
    with pytest.raises(ValueError, match="nonzero"):
        torch.arange(0, 3, 0.5, dtype=torch.int64)


def test_arange_takes_its_dtype_from_tensors_and_out():
    assert torch.arange(torch.tensor(2.0)).dtype is torch.float32
    assert torch.arange(0, 1, 0.5, out=torch.empty(0).double()).tolist() == [0, 0.5]


def test_linspace_has_exact_ends():
    found = torch.linspace(0.1, 7.9, 1001, dtype=torch.float64).tolist()
    assert (found[0], found[-1]) == (0.1, 7.9)
    assert torch.linspace(0.5, 7.9, 4, dtype=torch.int64).tolist() == [0, 2, 4, 7]
    assert torch.logspace(0, 3, 4, dtype=torch.int64).tolist() == [1, 10, 100, 1000]
