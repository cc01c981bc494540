import sys

import pytest

from opweave.native import system, threads
from tests.interpreters import python, write_files


def test_the_tightest_quota_of_version_2_applies(tmp_path):
    write_files(tmp_path, {"own": "0::/outer/inner\n", "outer/inner/cpu.max": "max 100000\n"})
    assert system.cpu_quota(tmp_path, tmp_path / "own") is None
    write_files(tmp_path, {"outer/cpu.max": "250000 100000\n"})
    assert system.cpu_quota(tmp_path, tmp_path / "own") == 3
    write_files(tmp_path, {"cpu.max": "50000 100000\n"})
    assert system.cpu_quota(tmp_path, tmp_path / "own") == 1


@pytest.mark.parametrize("group", ["cpu", "cpu/jobs", "cpu/jobs/7"])
def test_a_quota_of_version_1_applies_inside_a_container_or_not(tmp_path, group):
    files = {f"{group}/cpu.cfs_quota_us": "-1\n", f"{group}/cpu.cfs_period_us": "100000\n"}
    write_files(tmp_path, files | {"own": "5:memory:/other\n4:cpu,cpuacct:/jobs/7\n"})
    assert system.cpu_quota(tmp_path, tmp_path / "own") is None
    write_files(tmp_path, {f"{group}/cpu.cfs_quota_us": "200000\n"})
    assert system.cpu_quota(tmp_path, tmp_path / "own") == 2


def test_the_quota_limits_the_processors(monkeypatch):
    monkeypatch.setattr(system, "_quota_of", lambda process: 1)
    assert system.available_processors() == 1


@pytest.mark.skipif(system.memory_limit() is None, reason="known only on Linux")
@pytest.mark.parametrize("name", ["job/memory.max", "memory/job/memory.limit_in_bytes"])
def test_the_memory_limit_follows_the_control_group(tmp_path, name):
    def limit(text):
        write_files(tmp_path, {"own": "5:memory:/job\n0::/job\n", name: text})
        return system.memory_limit(tmp_path, tmp_path / "own")

    assert limit("3000\n") - limit("1000\n") == 2000
    assert limit("max\n") == limit(f"{2**63 - 4096}\n") > limit("3000\n")


@pytest.mark.parametrize(
    ("mkl", "omp", "expected"),
    [("3", "5", 3), ("", "5", 5), ("0", "5,2", 5), ("x", "5", 5), ("4000", "", 1024)],
)
def test_variables_that_set_the_number_of_threads(monkeypatch, mkl, omp, expected):
    monkeypatch.setenv("MKL_NUM_THREADS", mkl)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert threads._default() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_forbidden_executable_memory_is_an_error():
    code = """
import ctypes, sys, opweave
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
    sys.exit(77)
for _ in range(2):
    try:
        opweave.ones(300, 300).softmax(-1)
    except RuntimeError as error:
        print(error)
"""
    if (done := python("-c", code)).returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert (done.returncode, done.stdout.count("may not make memory executable")) == (0, 2)
