"""Keeps a storage from moving while another thread writes to it, which would lose the write.

A queue sends a tensor, and so moves it to shared memory, in a thread of its own.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from opweave.native.locks import awaited_lock

_RETRY_SECONDS = 0.001
_lock = awaited_lock()

# For each thread, the tensors that its outermost operator writes to. A thread enters them here and
# then looks at `moving`, and a mover does the reverse, so one of the two sees the other.
active: dict[int, Sequence[Any]] = {}
moving: list[object] = []
os.register_at_fork(after_in_child=active.clear)


def give_way() -> None:
    """Let the move that is under way end before this thread goes on."""
    targets = active.pop(get_ident(), None)
    with _lock:
        if targets is not None:
            active[get_ident()] = targets


def _is_written(storage: object) -> bool:
    others = (targets for thread, targets in active.copy().items() if thread != get_ident())
    return any(tensor._storage is storage for targets in others for tensor in targets)


@contextmanager
def paused(storage: object) -> Iterator[None]:
    """Wait for other threads' writes to a storage, and hold back new writes."""
    with _lock:
        outer = moving.copy()
        try:
            moving.append(storage)
            while _is_written(storage):
                time.sleep(_RETRY_SECONDS)
            yield
        finally:
            moving[:] = outer
