import gc

import numpy as np
import pytest

import opweave as torch
from opweave.core import dtypes
from opweave.utils.dlpack import from_dlpack, to_dlpack


@pytest.mark.parametrize("dtype", [each for each in dtypes.ALL if each.kind != "q"], ids=str)
@pytest.mark.parametrize("export", [to_dlpack, lambda same: same])
def test_round_trip_shares_writable_memory(dtype, export):
    source = torch.ones(2, 3).to(dtype).t()
    found = from_dlpack(export(source))
    assert (found.dtype, found.stride(), found.data_ptr()) == (dtype, (1, 3), source.data_ptr())
    del source
    gc.collect()
    assert found.fill_(1).tolist() == [[1, 1]] * 3


def test_exchange_with_numpy():
    array = np.zeros(2)
    assert np.shares_memory(np.from_dlpack(torch.from_dlpack(array)), array)
    assert not np.shares_memory(torch.from_dlpack(array, copy=True).numpy(), array)
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        torch.from_dlpack(array).zero_()


def test_refusals():
    from_dlpack(capsule := to_dlpack(torch.ones(1)))
    for used in (capsule, [1]):
        with pytest.raises(RuntimeError, match="capsule"):
            from_dlpack(used)
    for tensor in (torch.ones(1, requires_grad=True), torch.ones(1, device="meta")):
        with pytest.raises(BufferError):
            tensor.__dlpack__()


class Producer:
    def __init__(self):
        self.array = np.ones(2)

    def __dlpack__(self, **options):
        self.options = options
        return self.array.__dlpack__(**options)


@pytest.mark.parametrize(
    ("make", "shares"),
    [
        (torch.tensor, False),
        (torch.as_tensor, True),
        (torch.asarray, True),
        (lambda source: torch.asarray(source, copy=True), False),
        (lambda source: torch.asarray(source.__dlpack__()), True),
        (lambda source: torch.as_tensor(source, dtype=torch.int32), False),
        (lambda source: from_dlpack(source, copy=True), False),
        (lambda source: from_dlpack(source.__dlpack__(), copy=True), False),
    ],
)
def test_constructors_take_producers(make, shares):
    make(source := Producer()).add_(1)
    assert source.array.tolist() == [1 + shares] * 2


def test_the_producer_gets_device_and_copy():
    from_dlpack(source := Producer(), device="cpu", copy=False)
    assert source.options == {"max_version": (1, 0), "dl_device": (1, 0), "copy": False}


def test_read_only_memory_stays_read_only():
    found = from_dlpack(to_dlpack(torch.frombuffer(b"ab", dtype=torch.uint8)))
    assert found.tolist() == [97, 98]
    with pytest.raises(RuntimeError, match="read-only"):
        found.zero_()
