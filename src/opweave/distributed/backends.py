"""The names of backends. MPI serves both of those that PyTorch has for CPUs."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

_HAS_MPI4PY = find_spec("mpi4py") is not None


class Backend(str):
    UNDEFINED, GLOO, MPI, NCCL, UCC, XCCL = "undefined", "gloo", "mpi", "nccl", "ucc", "xccl"

    def __new__(cls, name: str) -> Any:
        return name.lower()


def cpu_backend(requested: str | None) -> str:
    """The backend for CPU tensors in a request such as "gloo" or "cpu:gloo,cuda:nccl"."""
    for entry in (requested or Backend.GLOO).lower().split(","):
        if (name := entry.strip().removeprefix("cpu:")) in (Backend.GLOO, Backend.MPI):
            return name
    raise ValueError(f"opweave has no backend {requested!r}: ask for 'gloo' or 'mpi'")


def is_available() -> bool:
    """Whether the `distributed` extra is installed."""
    return _HAS_MPI4PY


def is_backend_available(backend: str) -> bool:
    return _HAS_MPI4PY and backend.lower() in (Backend.GLOO, Backend.MPI)


def _never() -> bool:
    return False


is_gloo_available = is_mpi_available = is_available
is_nccl_available = is_ucc_available = is_xccl_available = _never


def get_default_backend_for_device(device: Any) -> str:
    if str(device).partition(":")[0] != "cpu":
        raise ValueError(f"opweave has no backend for the device {device}")
    return Backend.GLOO


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ
