"""What programs have told capture about their functions and tensors."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from opweave.core.identity import IdentityMap
from opweave.core.state import state


class Treatment(enum.Enum):
    SKIP = enum.auto()  # left to Python
    SKIP_FRAME = enum.auto()  # left to Python, but not what it calls
    KEEP_WHOLE = enum.auto()  # one node of the graph
    CONSTANT = enum.auto()  # called once, while tracing
    UNWRAP = enum.auto()  # compiled itself, so its original is traced


treatments: IdentityMap[Treatment] = IdentityMap()
# For each marked tensor and dimension: the least and greatest size, or None to keep it fixed.
dimensions: IdentityMap[dict[int, tuple[int, int | None] | None]] = IdentityMap()
# Why a function is left to Python.
reasons: IdentityMap[str] = IdentityMap()
# While a compiled call leaves a step to Python: what runs a `SKIP_FRAME` function for that call.
frame_runner: ContextVar[Callable[..., Any] | None] = ContextVar("frame_runner", default=None)


def is_capturing() -> bool:
    """Whether this thread is turning bytecode into a graph."""
    return state.capturing
