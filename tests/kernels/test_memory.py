import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opweave.kernels import memory

F32 = np.dtype("f4")


@pytest.mark.parametrize("shape", [(), (0, 5), (3, 4), (300, 301)])
def test_shape_and_layout(shape):
    array = memory.empty(shape, F32)
    assert (array.shape, array.dtype) == (shape, F32)
    assert array.flags.c_contiguous and array.flags.writeable


def test_a_block_is_reused_only_after_its_last_view_dies(monkeypatch):
    monkeypatch.setattr(memory, "_heap", memory._Heap(1 << 22, 1 << 22))
    array = memory.empty((500, 500), F32)
    address, view = array.ctypes.data, memoryview(array[3:].T)
    del array
    other = memory.empty((500, 500), F32)
    assert address % 64 == 0 and other.ctypes.data != address
    del view
    assert memory.empty((499, 500), F32).ctypes.data == address


def test_blocks_of_random_sizes_and_lives_never_overlap_and_all_merge_again():
    heap, rng, live = memory._Heap(1 << 16, 3 << 16), np.random.default_rng(0), []
    for number in range(3000):
        count = int(rng.integers(1, 20)) * 1024
        live.append(heap.lend(count * 4, (count,), F32)[1:])
        live[-1].fill(number)
        while len(live) > rng.integers(1, 40):
            block = live.pop(rng.integers(len(live)))
            assert (block == block[0]).all()
        assert sum(map(len, heap.kept)) <= heap.limit
    del live, block
    for chunk in heap.kept:
        assert chunk.lend(len(chunk), (len(chunk) // 4,), F32) is not None


def test_chunks_beyond_the_limit_go_back_to_the_system_with_their_last_array():
    heap = memory._Heap(1 << 16, 2 << 16)
    arrays = [heap.lend(1 << 16, (1 << 14,), F32) for _ in range(10)]
    chunks = [weakref.ref(array.base) for array in arrays]
    del arrays
    assert sum(chunk() is not None for chunk in chunks) == 2


def test_no_python_runs_when_an_array_dies():
    array, calls = memory.empty((500, 500), F32), []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in calls


def test_more_than_the_process_may_have_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 1 << 30)
    with pytest.raises(MemoryError, match="can have 1,073,741,824"):
        memory.empty((1 << 29,), F32)


def test_threads_never_share_a_block():
    def is_private(number):
        array = memory.empty((50_000,), F32)
        array.fill(number)
        return (array == number).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_private, range(400)))


@pytest.mark.parametrize("shape", [(-1,), (-300, -300), (2**62, 4)])
def test_impossible_shapes_are_refused(shape):
    with pytest.raises(ValueError):
        memory.empty(shape, F32)
