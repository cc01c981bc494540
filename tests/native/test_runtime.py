import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opweave
from opweave.native import (
    array_arg,
    constant,
    f32,
    i64,
    kernel,
    loop,
    loop_while,
    parallel,
    require,
    scalar_arg,
    scratch,
    threads,
)
from tests.interpreters import run_script


@pytest.fixture(params=[1, 2, 5])
def thread_count(request):
    before = threads.get_num_threads()
    threads.set_num_threads(request.param)
    yield request.param
    threads.set_num_threads(before)


@kernel
def add_indices():
    out, size = array_arg("out", i64, 2, writable=True), scalar_arg("size", i64)
    for row in parallel(out.shape[0], 2):
        require(row < 5000, "too many rows")
        numbers = scratch(i64, size)
        require(numbers.as_integer() % 64 == 0, "misaligned")
        for column in loop(out.shape[1]):
            numbers[column] = row * out.shape[1] + column
        for column in parallel(out.shape[1]):
            out.at(row, column)[0] += numbers[column]


def visits_each_element_once(rows):
    out = np.zeros((rows, 7), "i8")
    add_indices()(out, 7)
    return np.array_equal(out.ravel(), np.arange(out.size))


def test_nested_loops_from_concurrent_callers(thread_count):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(visits_each_element_once, [0, 1, 2, 3, 81, 4999] * 50))


def test_failures_leave_the_pool_usable(thread_count):
    for _ in range(100):
        with pytest.raises(ValueError, match="too many rows"):
            add_indices()(np.zeros((6000, 1), "i8"), 1)
    for size in (-1, 2**55, 2**62):
        with pytest.raises(MemoryError):
            add_indices()(np.zeros((9, 1), "i8"), size)
    assert visits_each_element_once(100)


def test_workers_take_part_before_and_after_a_fork(monkeypatch):
    script = """
        import os, sys, time
        import numpy as np
        from opweave.native import array_arg, i64, kernel, loop_while, parallel, threads

        assert threads.get_num_threads() == 3
        assert not {"llvmlite", "platformdirs"} & set(sys.modules)

        @kernel
        def meet():
            arrived = array_arg("arrived", i64, 1, writable=True).data
            for _ in parallel(2):
                arrived.atomic_add(1)
                with loop_while(lambda: arrived.atomic_load() < 2):
                    arrived.prefetch()

        meet()(np.zeros(1, "i8"))
        child = os.fork()
        for _ in range(2):
            meet()(np.zeros(1, "i8"))
            time.sleep(0.05)  # long enough for the workers to fall asleep
        sys.exit(child and os.waitpid(child, 0)[1])
    """
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.run(command, timeout=60).returncode == 0


def test_thread_count_is_checked():
    with pytest.raises(RuntimeError, match="not 0"):
        threads.set_num_threads(0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_default_count_follows_the_affinity_of_a_forked_worker(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    run_script("""
        import os
        import opweave as torch

        x = torch.ones(300_000)
        x + x
        for chosen in (None, 3):
            if chosen:
                torch.set_num_threads(chosen)
            if not (child := os.fork()):
                os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
                x + x
                counts = len(os.listdir("/proc/self/task")), torch.get_num_threads()
                os._exit(counts != (chosen or 1, chosen or 1))
            assert os.waitpid(child, 0)[1] == 0
    """)


@kernel
def halve_together():
    """Each element is done by a thread of its own, since each waits for all the others."""
    x = array_arg("x", f32, 1, writable=True)
    arrived = array_arg("arrived", i64, 1, writable=True).data
    for place in parallel(x.shape[0]):
        arrived.atomic_add(1)
        with loop_while(lambda: arrived.atomic_load() < x.shape[0]):
            arrived.prefetch()
        x.at(place)[0] *= 0.5


@pytest.mark.parametrize("thread_count", [1, 3], indirect=True)
def test_flushing_denormals_reaches_every_worker_and_ends(thread_count):
    for mode in (False, True, False):
        x = np.full(thread_count, np.finfo("f4").tiny)
        try:
            assert opweave.set_flush_denormal(mode) is True
            halve_together()(x, np.zeros(1, "i8"))
        finally:
            opweave.set_flush_denormal(False)
        assert (x == 0).tolist() == [mode] * thread_count
    with pytest.raises(TypeError, match="bool"):
        opweave.set_flush_denormal("no")


def test_a_kernel_compiled_while_flushing_keeps_its_denormal_constants():
    @kernel
    def smallest():
        return constant(1e-45, f32)

    try:
        opweave.set_flush_denormal(True)
        compiled = smallest()
        assert np.float32(2**-126) * np.float32(0.5) == 0
    finally:
        opweave.set_flush_denormal(False)
    assert compiled() == 2.0**-149
