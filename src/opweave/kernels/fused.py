"""Chains of pointwise formulas and reductions along rows, as one loop."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from operator import add
from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.elementwise import convert
from opweave.kernels.rows import DType
from opweave.native import (
    Pointer,
    Value,
    Var,
    broadcast,
    cast,
    current_target,
    kernel,
    math,
    parallel,
    reduce_lanes,
    select,
    vectors,
)
from opweave.native.arguments import PlannedArguments
from opweave.native.values import truncated_divmod

_GRAIN = 8192
_FOLDS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (add, 0.0),
    "mean": (add, 0.0),
    "amax": (math.maximum, -inf),
    "amin": (math.minimum, inf),
}


class Load(NamedTuple):
    """The next argument, an array. Its stride along a row is 0, 1, or anything for None."""

    dtype: DType
    step: int | None


class Number(NamedTuple):
    """The next argument, a Python number."""

    is_integer: bool


class Apply(NamedTuple):
    """A formula of earlier terms, each converted to its dtype in `computes`.

    `constants` has the positions and values of the formula's other arguments.
    """

    formula: Callable[..., Any]
    constants: tuple[tuple[int, Any], ...]
    computes: tuple[DType, ...]
    dtype: DType
    sources: tuple[int, ...] = ()


class Reduce(NamedTuple):
    """The "sum", "mean", "amax" or "amin" of an earlier floating term over each row."""

    fold: str
    dtype: DType
    sources: tuple[int, ...] = ()


Term = Load | Number | Apply | Reduce


def _lanes(terms: tuple[Term, ...]) -> int:
    dtypes = [np.dtype(np.float32), *(t.dtype for t in terms if not isinstance(t, Number))]
    dtypes += [each for term in terms if isinstance(term, Apply) for each in term.computes]
    return min(map(current_target().lanes, dtypes))


class _Row:
    """Evaluates terms along one row. Those that are the same all along it are computed once."""

    def __init__(
        self, terms: tuple[Term, ...], given: dict[int, Any], indices: list[Value], length: Value
    ) -> None:
        self.terms, self.given, self.lanes = terms, given, _lanes(terms)
        self.starts: dict[int, Pointer] = {}
        self.fixed: dict[int, Value] = {}
        for place, term in enumerate(terms):
            if isinstance(term, Number):
                self.fixed[place] = broadcast(given[place], self.lanes)
            elif isinstance(term, Load):
                self.starts[place] = given[place].at(*indices)
                if term.step == 0:
                    self.fixed[place] = broadcast(self.starts[place].load(), self.lanes)
            elif isinstance(term, Reduce):
                self.fixed[place] = self._reduce(term, length)
            elif all(source in self.fixed for source in term.sources):
                self.fixed[place] = self._apply(term, [self.fixed[s] for s in term.sources])

    def _apply(self, term: Apply, operands: list[Value]) -> Value:
        values: list[Any] = [
            convert(value, wanted, getattr(self.terms[source], "dtype", None))
            for value, wanted, source in zip(operands, term.computes, term.sources, strict=True)
        ]
        for position, constant in term.constants:
            values.insert(position, constant)
        return broadcast(convert(term.formula(*values), term.dtype), self.lanes)

    def _reduce(self, term: Reduce, length: Value) -> Value:
        combine, neutral = _FOLDS[term.fold]
        partial = Var(broadcast(cast(neutral, term.dtype), self.lanes))
        for column, mask in vectors(length, self.lanes):
            values = self.at(term.sources[0], column, mask)
            values = values if mask is None else select(mask, values, neutral)
            partial.value = combine(values, partial.value)
        total = reduce_lanes(partial.value, combine)
        if term.fold == "mean":
            total /= cast(length, total.type)
        return broadcast(convert(total, term.dtype), self.lanes)

    def at(self, wanted: int, column: Value, mask: Value | None) -> Value:
        known = dict(self.fixed)

        def value(place: int) -> Value:
            if place not in known:
                term = self.terms[place]
                if isinstance(term, Apply):
                    known[place] = self._apply(term, [value(source) for source in term.sources])
                else:
                    assert isinstance(term, Load)
                    step = term.step or self.given[place].strides[-1]
                    start = self.starts[place] + column * step
                    known[place] = start.load(self.lanes, mask, 0, step)
            return known[place]

        return value(wanted)


@kernel
def fused_kernel(terms: tuple[Term, ...], result: Load, rank: int) -> None:
    """`run(top, rows, left, columns, out, *arguments)` stores the last term in part of `out`.

    The arrays share one shape, and rows are counted through all its axes but the last. An `out`
    with the step 0 gets one value for each row. It may be one of the operands.
    """
    arguments = PlannedArguments()
    top, rows, left, columns = (arguments.integer() for _ in range(4))
    out = arguments.array(result.dtype, rank)
    given: dict[int, Any] = {}
    for place, term in enumerate(terms):
        if isinstance(term, Load):
            given[place] = arguments.array(term.dtype, rank)
        elif isinstance(term, Number):
            given[place] = arguments.integer() if term.is_integer else arguments.real()

    reduces = any(isinstance(term, Reduce) for term in terms)
    width = columns if reduces else math.minimum(columns, _GRAIN)
    across, last = (columns + width - 1) // width, len(terms) - 1
    for task in parallel(rows * across, _GRAIN // (width + 8) + 1):
        number = task if reduces else truncated_divmod(task, across)[0]
        start, rest = left + (task - number * across) * width, top + number
        indices: list[Value] = []
        for size in out.shape[-2:0:-1]:
            rest, index = truncated_divmod(rest, size)
            indices.insert(0, index)
        row, written = _Row(terms, given, [rest, *indices], out.shape[-1]), out.at(rest, *indices)
        if result.step == 0:
            written.store(row.fixed[last][0])
            continue
        step = result.step or out.strides[-1]
        for offset, mask in vectors(math.minimum(width, left + columns - start), row.lanes):
            column = start + offset
            (written + column * step).store(row.at(last, column, mask), mask, step)
