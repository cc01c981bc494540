"""What programs have told capture about their functions and tensors."""

from __future__ import annotations

import enum

from opweave.core.identity import IdentityMap
from opweave.core.state import state


class Treatment(enum.Enum):
    SKIP = enum.auto()  # left to Python
    KEEP_WHOLE = enum.auto()  # one node of the graph
    CONSTANT = enum.auto()  # called once, while tracing
    UNWRAP = enum.auto()  # compiled itself, so its original is traced


treatments: IdentityMap[Treatment] = IdentityMap()
# For each marked tensor and dimension: the least and greatest size, or None to keep it fixed.
dimensions: IdentityMap[dict[int, tuple[int, int | None] | None]] = IdentityMap()


def is_capturing() -> bool:
    """Whether this thread is turning bytecode into a graph."""
    return state.capturing
