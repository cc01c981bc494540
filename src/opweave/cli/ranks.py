"""Running a program as the ranks of an MPI job."""

import os
import re
import shutil
import signal
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from opweave.cli.launchers import AS_RANK, LAUNCHERS
from opweave.native.system import available_processors, share_of_processors

_TORCHRUN_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def start_ranks(count: int, python: list[str], arguments: list[str]) -> NoReturn:
    """Replace this process with an mpiexec that runs `opweave run ARGUMENTS` `count` times."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    if (mpiexec := shutil.which("mpiexec", path=os.pathsep.join(folders))) is None:
        sys.exit("opweave run: --nproc needs mpiexec: pip install mpi4py mpich")
    os.environ.pop("OPWEAVE_RANK", None)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_processors() // count)))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # Output goes through pipes.
    # Open MPI would bind all of a rank's threads to one core.
    for name in ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"):
        os.environ.setdefault(name, "none")
    word = b"\0".join(map(os.fsencode, arguments)).hex()
    os.execv(mpiexec, [mpiexec, "-n", str(count), *python, "-m", "opweave", "run", AS_RANK, word])


def _tasks_on_node(counts: str, node: int) -> int:
    """Slurm writes 4, 4, 4, 3 as "4(x3),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))][node]


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would set, from what a launcher has. Nothing if there is no launcher."""
    names = next((each for each in LAUNCHERS if all(map(environment.get, each))), None)
    if names is None:
        return {}
    rank, size, local_rank, local_size = (environment[name] for name in names)
    if names[0] == "SLURM_PROCID":
        local_size = str(_tasks_on_node(local_size, int(environment.get("SLURM_NODEID", 0))))
    variables = dict(zip(_TORCHRUN_NAMES, (rank, size, local_rank, local_size), strict=True))
    variables |= {"ROLE_RANK": rank, "ROLE_WORLD_SIZE": size, "MASTER_PORT": "29500"}
    if local_size == size:
        variables |= {"MASTER_ADDR": "localhost", "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    return variables


def become_rank(even_alone: bool) -> None:
    """Under a launcher, prepare this process to run the program. It may return in a child."""
    variables = rank_variables(os.environ)
    # A rank's own children inherit its variables, and are no ranks.
    if not variables or "OPWEAVE_RANK" in os.environ:
        return
    if variables["WORLD_SIZE"] == "1" and not even_alone:
        return
    variables["OMP_NUM_THREADS"] = str(share_of_processors(int(variables["LOCAL_WORLD_SIZE"])))
    os.environ.update({**variables, **os.environ, "OPWEAVE_RANK": variables["RANK"]})
    os.environ.update({name: variables[name] for name in _TORCHRUN_NAMES})
    if "MPI_LOCALNRANKS" in os.environ and "PMI_FD" in os.environ and (child := os.fork()):
        _watch(child, int(os.environ["PMI_FD"]))


def _watch(child: int, launcher: int) -> NoReturn:
    """End the job if the rank fails. MPICH would not if that happened before MPI had started."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # The launcher signals the whole process group.
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        status = status if status > 0 else 128 - status
        with suppress(OSError):
            os.write(2, f"opweave run: rank {os.environ['RANK']} {how}\n".encode())
        with suppress(OSError):
            os.write(launcher, f"cmd=abort exitcode={status}\n".encode())  # in PMI's protocol
    os._exit(status)
