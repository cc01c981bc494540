"""Python's `multiprocessing`, and `spawn`. A tensor that is sent moves to shared memory."""

import multiprocessing as _standard
from multiprocessing import *  # noqa: F403

from opweave.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    spawn,
    start_processes,
)

__all__ = [
    "ProcessContext",
    "ProcessExitedException",
    "ProcessRaisedException",
    "get_all_sharing_strategies",
    "get_sharing_strategy",
    "set_sharing_strategy",
    "spawn",
    "start_processes",
]
__all__ += _standard.__all__
_strategy = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Record a choice between PyTorch's two ways to the same result. opweave has one way."""
    global _strategy
    if new_strategy not in (known := get_all_sharing_strategies()):
        raise ValueError(f"the strategy is one of {sorted(known)}, not {new_strategy!r}")
    _strategy = new_strategy
