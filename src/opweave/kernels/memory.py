"""Allocation of results. Large blocks are recycled, because touching fresh pages is slow."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

_ALIGNMENT = 64
_SMALLEST_RECYCLED = 64 << 10
_MAX_IDLE_BYTES = 256 << 20

# The array that owns the memory, and the first aligned address in it.
_Block = tuple[np.ndarray, int]


class _IdleBlocks:
    """Blocks that no array refers to, by size, the least recently returned size first.

    Nobody waits for the lock, since a finalizer may interrupt its holder. Whoever finds it
    taken allocates or frees in the ordinary way.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.by_size: dict[int, list[_Block]] = {}
        self.total = 0

    def take(self, size: int) -> _Block:
        if self.lock.acquire(False):
            try:
                if blocks := self.by_size.get(size):
                    self.total -= size
                    return blocks.pop()
            finally:
                self.lock.release()
        owner = np.empty(size + _ALIGNMENT, np.uint8)
        return owner, -(-owner.ctypes.data // _ALIGNMENT) * _ALIGNMENT

    def give(self, size: int, block: _Block) -> None:
        if size > self.limit or not self.lock.acquire(False):
            return
        try:
            blocks = self.by_size[size] = self.by_size.pop(size, [])
            blocks.append(block)
            self.total += size
            while self.total > self.limit:
                stalest = next(iter(self.by_size))
                if self.by_size[stalest]:
                    self.by_size[stalest].pop()
                    self.total -= stalest
                else:
                    del self.by_size[stalest]
        finally:
            self.lock.release()


_idle = _IdleBlocks(_MAX_IDLE_BYTES)
os.register_at_fork(after_in_child=_idle.reset)


@cache
def _lease_type(size: int) -> Any:
    """The base of a recycled array: it lives until the last view dies, then returns its block."""
    give = _idle.give

    class Lease(ctypes.Array[ctypes.c_char]):
        __slots__ = ("block",)
        _type_, _length_ = ctypes.c_char, size
        block: _Block

        def __del__(self) -> None:
            give(size, self.block)

    return Lease


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray:
    """An uninitialised C-contiguous array, 64-byte aligned if it takes 64 KiB or more."""
    needed = int(prod(shape)) * dtype.itemsize
    if not _SMALLEST_RECYCLED <= needed < 1 << 48 or dtype.hasobject:
        return np.empty(shape, dtype)
    # Eight sizes to each doubling let similar shapes share blocks and waste at most an eighth.
    step = 1 << needed.bit_length() - 4
    size = (needed + step - 1) & -step
    block = _idle.take(size)
    lease = _lease_type(size).from_address(block[1])
    lease.block = block
    return np.ndarray(shape, dtype, lease)
