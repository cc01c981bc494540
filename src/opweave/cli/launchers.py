"""Telling whether a launcher started this process. Every run asks, so it imports little."""

import os

# mpiexec reads some arguments of a program as its own, such as ":", so they travel as one word.
AS_RANK = "--as-rank"
# The rank and size, overall and on this machine, in Open MPI, in MPICH and its kin, and in a step
# of Slurm. Either of the first two may run inside the last.
LAUNCHERS = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
)


def is_launched() -> bool:
    return any(names[0] in os.environ for names in LAUNCHERS)


def decode_arguments(word: str) -> list[str]:
    return [*map(os.fsdecode, bytes.fromhex(word).split(b"\0"))]
