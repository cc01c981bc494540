"""Allocation of results. Large blocks are recycled, because touching fresh pages is slow.

They are cut from a region of huge pages, lowest address first, and merge again when they die. So
memory that served one shape serves any other, and a process needs little more than its live peak.
No Python runs when an array dies, since a finalizer would swallow the `KeyboardInterrupt` that met
it. The next allocation takes the block back.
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

from opweave.native.system import is_address_space_scarce, memory_limit

_ALIGNMENT = 64
_PAGE, _HUGE_PAGE = 4096, 2 << 20
_SMALLEST_RECYCLED, _LARGEST_RECYCLED = 64 << 10, 256 << 20
# Blocks cannot merge across regions, so small ones waste much. Untouched pages cost nothing.
_REGION_BYTES, _SCARCE_REGION_BYTES = 2 << 30, 32 << 20
_FIRST_IDLE_LIMIT, _LAST_IDLE_LIMIT = 256 << 20, 1 << 30


class _Lease(weakref.ref[np.ndarray]):
    """Refers to the array that all views of a block have as their base."""

    __slots__ = ("edges", "start", "stop")
    edges: list[int]
    start: int
    stop: int


class _Region(mmap.mmap):
    def __new__(cls, size: int) -> _Region:
        return super().__new__(cls, -1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def __init__(self, size: int) -> None:
        with suppress(AttributeError, OSError):
            self.madvise(mmap.MADV_HUGEPAGE)
        # The start and stop of each free stretch, in order. Each change is one assignment, so
        # that an interrupt can lose a block but never lend one twice.
        self.edges = [0, size]

    def is_unused(self) -> bool:
        return self.edges == [0, len(self)]

    def release_free_pages(self) -> None:
        # Giving back part of a huge page would split it for good.
        skew = np.frombuffer(self, np.uint8).ctypes.data % _HUGE_PAGE
        for start, stop in zip(self.edges[::2], self.edges[1::2], strict=True):
            first, last = start + -(start + skew) % _HUGE_PAGE, stop - (stop + skew) % _HUGE_PAGE
            if first < last:
                with suppress(OSError):
                    self.madvise(mmap.MADV_DONTNEED, first, last - first)


class _Heap:
    """Gives its free pages back to the system when they come to more than `idle_limit` bytes.

    The limit rises when such pages are needed again. So a model that is deleted frees its memory,
    while work that is repeated keeps what it needs.
    """

    def __init__(self, idle_limit: int = _FIRST_IDLE_LIMIT) -> None:
        self.idle_limit = idle_limit
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()  # noqa: TID251  # a child resets the whole heap
        self.regions: list[_Region] = []
        self._leases: dict[int, _Lease] = {}
        self._ended: list[_Lease] = []
        # Bytes that are lent, the most since the last release, and how many that one gave back.
        self.lent = self.most_lent = self._released = 0

    def lend(self, size: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray | None:
        # Its holder may be this very thread, interrupted by a signal handler or a finalizer.
        if self._lock.locked():
            return None
        with self._lock:
            if self._ended:
                self._reclaim(self.idle_limit)
            while True:
                for region in self.regions:
                    edges = region.edges
                    for place in range(0, len(edges), 2):
                        if edges[place + 1] - edges[place] >= size:
                            return self._cut(region, place, size, shape, dtype)
                if not self._grow(size):
                    return None

    def make_room(self) -> None:
        """Give back the free pages, for a block that comes from elsewhere."""
        if not self._lock.locked():
            with self._lock:
                self._reclaim(_LARGEST_RECYCLED // 8)
                self._released = 0

    def _cut(
        self, region: _Region, place: int, size: int, shape: Sequence[int], dtype: np.dtype[Any]
    ) -> np.ndarray:
        edges = region.edges
        start, stop = edges[place], edges[place + 1]
        array = np.ndarray(shape, dtype, region, start)
        if stop - start - size < _SMALLEST_RECYCLED:  # a sliver would only slow every search
            del edges[place : place + 2]
        else:
            edges[place] = stop = start + size
        lease = _Lease(array, self._ended.append)
        lease.edges, lease.start, lease.stop = edges, start, stop
        self._leases[id(lease)] = lease
        self.lent += stop - start
        if self.lent > self.most_lent:
            self.most_lent = self.lent
        return array

    def _reclaim(self, idle_limit: int) -> None:
        while self._ended:
            lease = self._ended.pop()
            self._leases.pop(id(lease), None)
            edges, start, stop = lease.edges, lease.start, lease.stop
            place = bisect(edges, start)
            joins_before = place > 0 and edges[place - 1] == start
            joins_after = place < len(edges) and edges[place] == stop
            added = (start, stop)[joins_before : 2 - joins_after]
            edges[place - joins_before : place + joins_after] = added
            self.lent -= stop - start
        if (idle := self.most_lent - self.lent) > idle_limit:
            if self._released and idle_limit == self.idle_limit:
                most = min(_LAST_IDLE_LIMIT, (memory_limit() or 8 * _LAST_IDLE_LIMIT) // 8)
                idle_limit = self.idle_limit = max(idle_limit, min(2 * idle, most))
            if idle > idle_limit:
                self.regions = [each for each in self.regions if not each.is_unused()]
                for region in self.regions:
                    region.release_free_pages()
                self.most_lent, self._released = self.lent, idle

    def _grow(self, size: int) -> bool:
        self.regions = [each for each in self.regions if not each.is_unused()]
        wanted = _SCARCE_REGION_BYTES if is_address_space_scarce() else _REGION_BYTES
        for length in (wanted, wanted // 4, wanted // 16, 0):
            with suppress(OSError):
                self.regions.append(_Region(max(length, size)))
                return True
        return False


_heap = _Heap()
# Writing to the parent's free pages would copy them, a small page at a time.
os.register_at_fork(after_in_child=_heap.reset)


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """An uninitialised C-contiguous array, 64-byte aligned if it takes 64 KiB or more."""
    needed = int(prod(shape)) * dtype.itemsize
    if not _SMALLEST_RECYCLED <= needed < 1 << 62 or dtype.hasobject:
        return np.empty(shape, dtype)
    if needed <= _LARGEST_RECYCLED:
        if (array := _heap.lend(needed + _PAGE - 1 & -_PAGE, shape, dtype)) is not None:
            return array
    # The system may grant more than it has, and kill the process that then uses it.
    elif needed > (limit := memory_limit() or needed):
        raise MemoryError(f"{needed:,} bytes are needed, and this process can have {limit:,}")
    else:
        _heap.make_room()
    block = np.empty(needed + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _ALIGNMENT)
