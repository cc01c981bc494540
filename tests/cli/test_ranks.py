import os
import subprocess
import sys

import pytest

from opweave.cli.ranks import rank_variables
from opweave.native import system
from tests.interpreters import environment, python

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
SLURM = {"SLURM_PROCID": "13", "SLURM_LOCALID": "1", "SLURM_NODEID": "3"}
STEP = {**SLURM, "SLURM_STEP_NUM_TASKS": "15", "SLURM_STEP_TASKS_PER_NODE": "4(x3),3"}
OPEN_MPI = {"RANK": "5", "SIZE": "8", "LOCAL_RANK": "1", "LOCAL_SIZE": "4"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (STEP, "13 15 1 3"),
        ({**STEP, "PMI_RANK": "13", "PMI_SIZE": "15"}, "13 15 1 3"),
        (STEP | {f"OMPI_COMM_WORLD_{name}": text for name, text in OPEN_MPI.items()}, "5 8 1 4"),
        ({**SLURM, "SLURM_NTASKS": "15"}, ""),  # a batch script, outside srun
    ],
)
def test_a_launchers_variables_become_torchruns(given, expected):
    found = rank_variables(given)
    assert [found[name] for name in NAMES if name in found] == expected.split()


def test_the_program_sees_them():
    code = "import os; print(os.environ['LOCAL_RANK'], os.environ['OMP_NUM_THREADS'])"
    variables = environment() | STEP | {"LOCAL_RANK": "9", "OMP_NUM_THREADS": "7"}
    assert python("-m", "opweave", "run", "-c", code, env=variables).stdout == "1 7\n"


@pytest.mark.parametrize("options", [["--nproc"], ["--nproc=2"], ["--nproc", "0", "x"]])
def test_nproc_needs_a_count_and_a_program(options):
    done = python("-m", "opweave", "run", *options)
    assert done.returncode == 2 and "number of ranks" in done.stderr


@pytest.mark.parametrize(
    ("own", "launchers", "quota", "threads"),
    [
        (64, 64, None, 16),
        (64, 64, 4, 1),
        (8, 8, None, 2),  # unbound, in a cpuset
        (2, 64, None, 2),  # bound to its own cores
        (32, 64, None, 16),  # bound to a socket
        (16, 64, 8, 2),
        (2, 2, None, 1),
    ],
)
def test_four_ranks_share_what_the_job_may_use(monkeypatch, own, launchers, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(own), raising=False)
    monkeypatch.setattr(system, "_launcher_processors", lambda: launchers)
    monkeypatch.setattr(system, "_quota_of", lambda _: quota)
    assert system.share_of_processors(4) == threads


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_a_bound_rank_finds_its_launchers_processors_and_stays_bound():
    code = """
import os
from opweave.native import system
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(system._launcher_processors(), len(os.sched_getaffinity(0)))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], process_group=0, timeout=120)
    assert [*map(int, printed.split())] == [len(os.sched_getaffinity(0)), 1]
