"""Gives each temporary buffer a place in one block, shared by those that never live together."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from heapq import heappop, heappush
from math import gcd, inf
from typing import Any

from opweave.compiler.ir import Buffer
from opweave.compiler.varying import Varying

_ALIGNMENT = 64
_Life = tuple[int, int]


def _toggle(edges: list[Any], edge: int) -> None:
    """Where two edges meet, they cancel."""
    place = bisect_left(edges, edge)
    if edges[place] == edge:
        del edges[place]
    else:
        edges.insert(place, edge)


def _first_fit(wanted: Mapping[Buffer, tuple[int, _Life]]) -> tuple[dict[Buffer, int], int]:
    """Each takes the lowest gap that fits, which keeps the work in memory that is in the cache."""
    offsets: dict[Buffer, int] = {}
    edges: list[Any] = [0, inf]  # the start and end of each gap, in order
    taken: list[tuple[int, int, int]] = []  # last step, start and end, as a heap
    total = 0
    for buffer, (size, (first, last)) in wanted.items():
        while taken and taken[0][0] < first:
            for edge in heappop(taken)[1:]:
                _toggle(edges, edge)
        place = next(edges[i] for i in range(0, len(edges), 2) if edges[i] + size <= edges[i + 1])
        _toggle(edges, place)
        _toggle(edges, place + size)
        heappush(taken, (last, place, place + size))
        offsets[buffer], total = place, max(total, place + size)
    return offsets, total


def _aligned(size: Any) -> Any:
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def plan_arena(lives: Mapping[Buffer, _Life]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the total size, given the first and last steps that use each.

    The buffers come in the order of their first steps. Those whose sizes vary in proportion share
    a part of the arena, so that one arrangement is right at every size.
    """
    fixed: dict[Buffer, tuple[int, _Life]] = {}
    parts: dict[int, tuple[Varying, dict[Buffer, tuple[int, _Life]]]] = {}
    for buffer, life in lives.items():
        size: Any = buffer.nbytes
        if type(size) is Varying:
            factor, unit = size.factored()
            parts.setdefault(unit.slot, (unit, {}))[1][buffer] = factor, life
        else:
            fixed[buffer] = _aligned(size or 1), life
    offsets, total = _first_fit(fixed)
    for unit, members in parts.values():
        common = gcd(*[factor for factor, _ in members.values()])
        places, count = _first_fit({x: (n // common, life) for x, (n, life) in members.items()})
        step = _aligned(unit * common)
        offsets.update({buffer: total + place * step for buffer, place in places.items()})
        total += count * step
    return offsets, total
