import numpy as np
import pytest

import opweave as torch


def test_arrays_and_tensors_share_strided_memory():
    source = np.arange(12).reshape(3, 4)
    tensor = torch.from_numpy(source.T[1:, ::2])
    assert (tensor.stride(), tensor.tolist()) == ((1, 8), [[1, 9], [2, 10], [3, 11]])
    assert np.shares_memory(np.asarray(tensor), source)
    assert not np.shares_memory(np.array(tensor), source)


def test_numpy_functions_give_tensors():
    tensor = torch.tensor([4.0])
    results = [np.sqrt(tensor), tensor - np.array([2.0]), np.float32(0.5) * tensor]
    assert [each.tolist() for each in results if type(each) is torch.Tensor] == [[2]] * 3


def test_frombuffer():
    data = bytearray(b"\x09\x01\x00\x02\x00")
    tensor = torch.frombuffer(data, dtype=torch.int16, offset=1)
    data[1] = 7
    assert tensor.tolist() == [7, 2]
    for options in ({}, {"count": 3}, {"count": 0}, {"offset": -1}, {"offset": 5}):
        with pytest.raises(ValueError):
            torch.frombuffer(data, dtype=torch.int16, **options)
    with pytest.raises(RuntimeError, match="read-only"):
        torch.frombuffer(b"ab", dtype=torch.uint8).zero_()


def test_what_cannot_be_shared_is_refused():
    for error, action in [
        (ValueError, lambda: torch.from_numpy(np.ones(2)[::-1])),
        (TypeError, lambda: torch.from_numpy(np.array(["a"]))),
        (RuntimeError, lambda: np.asarray(torch.ones(1, requires_grad=True))),
        (TypeError, lambda: torch.ones(1, device="meta").numpy()),
    ]:
        with pytest.raises(error):
            action()
