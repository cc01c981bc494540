import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opweave.kernels import memory
from tests.interpreters import run_script

F32 = np.dtype("f4")


@pytest.fixture
def heap(monkeypatch):
    monkeypatch.setattr(memory, "_heap", memory._Heap())
    return memory._heap


@pytest.mark.parametrize("shape", [(), (0, 5), (3, 4), (300, 301)])
def test_shape_and_layout(shape):
    array = memory.empty(shape, F32)
    assert (array.shape, array.dtype) == (shape, F32)
    assert array.flags.c_contiguous and array.flags.writeable


def test_a_block_is_reused_only_after_its_last_view_dies(heap):
    array = memory.empty((500, 500), F32)
    address, view = array.ctypes.data, memoryview(array[3:].T)
    del array
    other = memory.empty((500, 500), F32)
    assert address % 64 == 0 and other.ctypes.data != address
    del view
    assert memory.empty((499, 500), F32).ctypes.data == address


@pytest.mark.parametrize("region_bytes", [1 << 19, 1 << 26])
def test_blocks_of_random_sizes_and_lives_keep_their_values_and_all_merge_again(
    heap, monkeypatch, region_bytes
):
    monkeypatch.setattr(memory, "_REGION_BYTES", region_bytes)
    monkeypatch.setattr(memory, "_HUGE_PAGE", mmap.PAGESIZE)
    monkeypatch.setattr(memory, "_LAST_IDLE_LIMIT", 0)
    rng, live, heap.idle_limit = np.random.default_rng(0), [], 1 << 19
    for number in range(1, 1500):
        live.append((number, memory.empty((int(rng.integers(17_000, 150_000)),), F32)[1:]))
        live[-1][1].fill(number)
        while len(live) > rng.integers(1, 40):
            value, block = live.pop(rng.integers(len(live)))
            assert (block == value).all()
    del live, block
    heap.make_room()
    assert heap.lent == 0 and all(region.is_unused() for region in heap.regions)


def test_memory_that_served_one_size_serves_another(heap):
    small = [memory.empty((1 << 16,), F32) for _ in range(8)]
    address = small[0].ctypes.data
    del small
    assert memory.empty((8 << 16,), F32).ctypes.data == address


def gives_pages_back():
    """Whether the pages of 16 MiB of blocks are zeros again after the blocks have died."""
    blocks = [memory.empty((1 << 20,), F32) for _ in range(4)]
    for each in blocks:
        each.fill(1)
    region = each.base
    del blocks, each
    memory.empty((1 << 14,), F32)
    return not any(region[8 << 20 : (8 << 20) + 4])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep the pages' contents")
@pytest.mark.parametrize("available", [1 << 40, 64 << 20])
def test_free_pages_go_back_unless_the_work_repeats_and_memory_is_plenty(
    heap, monkeypatch, available
):
    monkeypatch.setattr(memory, "memory_limit", lambda: available)
    heap.idle_limit, lasting = 4 << 20, memory.empty((1 << 14,), F32)
    lasting.fill(7)
    is_tight = available < 1 << 30
    assert [gives_pages_back() for _ in range(3)] == [True, is_tight, is_tight]
    assert (lasting == 7).all()


def test_a_limit_on_address_space_is_not_spent_on_reserves():
    run_script("""
        import resource
        import opweave as torch

        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, resource.RLIM_INFINITY))
        assert len(torch.empty(1 << 20)._array.base) <= 32 << 20
    """)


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
