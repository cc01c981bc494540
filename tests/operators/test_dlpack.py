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
