"""Gives each temporary buffer a place in one block, shared by those that never live together."""

from __future__ import annotations

from bisect import insort
from collections.abc import Mapping

from opweave.compiler.ir import Buffer

_ALIGNMENT = 64


def plan_arena(lives: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the total size, given the first and last steps that use each.

    The buffers come in the order of their first steps. Each takes the lowest gap that fits, which
    keeps the work in memory that is still in the cache.
    """
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int]] = []  # start, end and last step
    total = 0
    for buffer, (first, last) in lives.items():
        taken = [each for each in taken if each[2] >= first]
        size, place = -(-(buffer.nbytes or 1) // _ALIGNMENT) * _ALIGNMENT, 0
        for start, end, _ in taken:
            if place + size <= start:
                break
            place = end
        insort(taken, (place, place + size, last))
        offsets[buffer], total = place, max(total, place + size)
    return offsets, total
