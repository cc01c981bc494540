"""Allocation of results. Large blocks are recycled, because touching fresh pages is slow.

They are cut from chunks of huge pages, lowest address first, and merge again when they die. So
memory that served one shape serves any other, and a process needs little more than its live peak.
No Python runs when an array dies: a finalizer would swallow the `KeyboardInterrupt` that met it.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from opweave.native.system import memory_limit

_ALIGNMENT = 64
_PAGE = 4096
_SMALLEST_RECYCLED = 64 << 10
_CHUNK_BYTES = 64 << 20
_MOST_KEPT_BYTES = 256 << 20


class _Lease(weakref.ref[np.ndarray]):
    """Refers to the array that all views of a block have as their base."""

    __slots__ = ("start", "stop")
    start: int
    stop: int


class _Chunk(mmap.mmap):
    """Address space that goes back to the system once no array uses it and no heap keeps it."""

    def __new__(cls, size: int) -> _Chunk:
        return super().__new__(cls, -1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def __init__(self, size: int) -> None:
        with suppress(AttributeError, OSError):
            self.madvise(mmap.MADV_HUGEPAGE)
        # The start and stop of each free stretch, in order.
        self.edges = [0, size]
        self.leases: dict[int, _Lease] = {}
        self.ended: list[_Lease] = []

    def _reclaim(self) -> None:
        edges = self.edges
        while self.ended:
            lease = self.ended.pop()
            del self.leases[id(lease)]
            start, stop = lease.start, lease.stop
            place = bisect(edges, start)
            joins_before = place > 0 and edges[place - 1] == start
            joins_after = place < len(edges) and edges[place] == stop
            # One assignment, so that an interrupt can lose a block but never lend one twice.
            added = (start, stop)[joins_before : 2 - joins_after]
            edges[place - joins_before : place + joins_after] = added

    def lend(self, size: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray | None:
        if self.ended:
            self._reclaim()
        edges = self.edges
        for place in range(0, len(edges), 2):
            start = edges[place]
            stop = start + size
            if stop <= edges[place + 1]:
                array = np.ndarray(shape, dtype, self, start)
                if stop < edges[place + 1]:
                    edges[place] = stop
                else:
                    del edges[place : place + 2]
                lease = _Lease(array, self.ended.append)
                lease.start, lease.stop = start, stop
                self.leases[id(lease)] = lease
                return array
        return None


class _Heap:
    """Keeps the chunks that it last needed, up to `limit` bytes, and knows those still in use."""

    def __init__(self, chunk_bytes: int, limit: int) -> None:
        self._chunk_bytes, self.limit = chunk_bytes, limit
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()  # noqa: TID251  # a child resets the whole heap
        self.kept: list[_Chunk] = []
        self._others: list[weakref.ref[_Chunk]] = []

    def lend(self, size: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray | None:
        # Its holder may be this very thread, interrupted by a signal handler or a finalizer.
        if self._lock.locked():
            return None
        with self._lock:
            for chunk in self.kept:
                if (array := chunk.lend(size, shape, dtype)) is not None:
                    return array
            return self._lend_from_another(size, shape, dtype)

    def _lend_from_another(
        self, size: int, shape: Sequence[int], dtype: np.dtype[Any]
    ) -> np.ndarray | None:
        others = [chunk for each in self._others if (chunk := each()) is not None]
        for chunk in others:
            if (array := chunk.lend(size, shape, dtype)) is not None:
                break
        else:
            # Those that are unused were too small, and the new one can do their work.
            self.kept = [each for each in self.kept if each.leases]
            try:
                chunk = _Chunk(-(-size // self._chunk_bytes) * self._chunk_bytes)
            except OSError:
                return None
            array = chunk.lend(size, shape, dtype)
        kept = [chunk, *self.kept]
        others = [each for each in others if each is not chunk]
        while sum(map(len, kept)) > self.limit:
            others.append(kept.pop())
        self.kept, self._others = kept, [weakref.ref(each) for each in others]
        return array


_heap = _Heap(_CHUNK_BYTES, _MOST_KEPT_BYTES)
# Writing to the parent's free pages would copy them, a small page at a time.
os.register_at_fork(after_in_child=_heap.reset)


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """An uninitialised C-contiguous array, 64-byte aligned if it takes 64 KiB or more."""
    needed = int(prod(shape)) * dtype.itemsize
    if not _SMALLEST_RECYCLED <= needed < 1 << 62 or dtype.hasobject:
        return np.empty(shape, dtype)
    if needed <= _MOST_KEPT_BYTES:
        if (array := _heap.lend(needed + _PAGE - 1 & -_PAGE, shape, dtype)) is not None:
            return array
    # The system may grant more than it has, and kill the process that then uses it.
    elif needed > (limit := memory_limit() or needed):
        raise MemoryError(f"{needed:,} bytes are needed, and this process can have {limit:,}")
    block = np.empty(needed + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _ALIGNMENT)
