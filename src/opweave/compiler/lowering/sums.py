"""Sums and means that no fused loop can do: over leading dimensions, or very long rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import truediv
from typing import Any

from opweave.compiler import loops
from opweave.compiler.ir import Launch, Loop, Ref
from opweave.compiler.lowering.rules import Prelude, Rule
from opweave.core import dtypes
from opweave.kernels import folds
from opweave.kernels.fused import Apply


def _folded(before: Prelude, x: Ref) -> Ref:
    """`x`, which has three axes and is contiguous, summed along the second a block at a time."""
    outer, length, inner = x.shape
    family, block = (
        (folds.fold_rows, folds.ROW_BLOCK)
        if inner == 1
        else (folds.fold_columns, folds.COLUMN_BLOCK)
    )
    partials = Ref.fresh(dtypes.accumulator(x.dtype), (outer, -(-length // block), inner))
    kernel = family("sum", x.dtype.numpy, partials.dtype.numpy, True)
    before.append(Launch("sum", kernel, [partials, x], [partials]))
    return partials if length <= block else _folded(before, partials)


def total(
    before: Prelude, out: Ref, x: Ref, dims: Sequence[int], divisor: int = 1
) -> Loop | Launch:
    """The step that finishes the sum of `x` over `dims`, which are not negative."""
    order = sorted(range(len(x.shape)), key=x.strides.__getitem__, reverse=True)
    x = before.contiguous(x.permuted(order))
    sizes, stop = list(x.shape), len(order)
    while stop:
        start = stop
        while start and (order[start - 1] in dims or sizes[start - 1] == 1):
            start -= 1
        if (length := prod(sizes[start:stop])) > 1:
            x = _folded(before, x.viewed(prod(sizes[:start]), length, prod(sizes[stop:])))
            sizes[start:stop] = [1] * (stop - start)
        stop = max(start - 1, 0)
    sums = x.viewed(*sizes).permuted([order.index(dim) for dim in range(len(order))])
    sums = before.reshaped(sums, *out.shape)
    last = before[-1] if before else None
    if divisor == 1:
        if (
            isinstance(last, Launch)
            and last.writes[0].buffer is sums.buffer
            and sums[1:] == out[1:]
        ):
            written = last.writes[0]._replace(buffer=out.buffer)
            return replace(before.pop(), arguments=[written, last.arguments[1]], writes=[written])
        return loops.copy_loop(out, sums)
    wide = dtypes.accumulator(out.dtype).numpy
    return Loop("div", out, Apply(truediv, (), (wide, wide), out.dtype.numpy), [sums, divisor])


def _sum(
    is_mean: bool, before: Prelude, out: Ref, x: Ref, dim: Any, *_: Any
) -> Loop | Launch | None:
    if not x.shape or x.dtype.kind != "f" or x.dtype is not out.dtype:
        return None
    dims = [each % len(x.shape) for each in dim or range(len(x.shape))]
    return total(before, out, x, dims, x.numel // out.numel if is_mean else 1)


RULES: dict[str, Rule] = {"sum.dim_IntList": partial(_sum, False), "mean.dim": partial(_sum, True)}
