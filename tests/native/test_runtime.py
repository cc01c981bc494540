import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opweave.native import (
    array_arg,
    i64,
    kernel,
    loop,
    parallel,
    require,
    scalar_arg,
    scratch,
    system,
    threads,
)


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


def test_the_tightest_cgroup_quota_applies(tmp_path):
    (tmp_path / "outer/inner").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/outer/inner\n")
    (tmp_path / "outer/inner/cpu.max").write_text("max 100000\n")
    assert system.cpu_quota(tmp_path, tmp_path / "membership") is None
    (tmp_path / "outer/cpu.max").write_text("250000 100000\n")
    assert system.cpu_quota(tmp_path, tmp_path / "membership") == 3
