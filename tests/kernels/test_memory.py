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


def test_a_block_is_reused_only_after_its_last_view_dies():
    array = memory.empty((500, 500), F32)
    address, view = array.ctypes.data, memoryview(array[3:].T)
    del array
    other = memory.empty((500, 500), F32)
    assert address % 64 == 0 and other.ctypes.data != address
    del view
    assert memory.empty((499, 500), F32).ctypes.data == address


def test_idle_blocks_are_bounded():
    idle = memory._IdleBlocks(limit=1000)
    for size in (400, 300, 2000, 500):
        idle.give(size, idle.take(size))
    assert idle.total == 800
    assert [size for size, blocks in idle.by_size.items() if blocks] == [300, 500]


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
