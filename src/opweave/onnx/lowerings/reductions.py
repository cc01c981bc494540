"""Extremes, sorting and searching. ONNX leaves open what these make of NaN."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from opweave.control_flow import scan
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.promotion import promote_types
from opweave.core.symbolic import Symbolic
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Complex, Value
from opweave.operators.declare.reducing import reduced_dims


def _count(graph: Builder, flags: Value, dims: Any, keepdim: bool) -> Any:
    return graph.reduce("ReduceSum", flags.to(dtypes.int64), dims, keepdim)


def _extreme(op_type: str, graph: Builder, x: Value, dim: Any, keepdim: bool) -> Any:
    result = graph.reduce(op_type, x, dims := reduced_dims(dim, x.ndim), keepdim)
    if isinstance(has_elements := prod(x.shape[each] for each in dims) > 0, Symbolic):
        holds = graph.tensor(has_elements, dtypes.bool)
        result = graph.checked(result, holds, "max and min need an element")
    if x.dtype.kind != "f":
        return result
    return math.where(_count(graph, math.isnan(x), dims, keepdim) > 0, float("nan"), result)


lowering("amax")(partial(_extreme, "ReduceMax"))
lowering("amin")(partial(_extreme, "ReduceMin"))


@rewrite("logsumexp.default")
def _(self: Tensor, dim: Any, keepdim: bool) -> Any:
    """An axis that may be empty gets a term of no weight, since `amax` needs an element."""
    dims = reduced_dims(dim, self.ndim)
    if self._dtype.kind != "f" or all(known(self._shape[each] > 0) for each in dims):
        return NotImplemented
    pads = [int(side and each in dims) for each in reversed(range(self.ndim)) for side in (0, 1)]
    return aten.logsumexp(aten.constant_pad_nd(self, pads, -inf), dim, keepdim)


@lowering("any.dim")
def _(graph: Builder, x: Value, dim: int, keepdim: bool) -> Any:
    return _count(graph, x.to(dtypes.bool), reduced_dims(dim, x.ndim), keepdim) > 0


@lowering("all.dim")
def _(graph: Builder, x: Value, dim: int, keepdim: bool) -> Any:
    return _count(graph, ~x.to(dtypes.bool), reduced_dims(dim, x.ndim), keepdim) == 0


def _position(op_type: str, graph: Builder, x: Value, dim: int | None, keepdim: bool) -> Any:
    is_whole = dim is None or not x.ndim
    axis = 0 if dim is None or is_whole else wrap_dim(dim, x.ndim)
    x, keeps = graph.reshape(x, (-1,)) if is_whole else x, keepdim and not is_whole
    find = partial(graph.op, axis=axis, keepdims=int(keeps), dtype=dtypes.int64)
    found = find(op_type, x)
    if x.dtype.kind == "f":
        has_nan = _count(graph, math.isnan(x), [axis], keeps) > 0
        found = math.where(has_nan, find("ArgMax", math.isnan(x)), found)
    return graph.reshape(found, graph.result._shape) if is_whole and keepdim else found


lowering("argmax")(partial(_position, "ArgMax"))
lowering("argmin")(partial(_position, "ArgMin"))


@rewrite("equal")
def _(self: Tensor, other: Tensor) -> Any:
    return self._shape == other._shape and (self == other).all().item()


def _records(beats: Callable[..., Any], self: Tensor, dim: int) -> Any:
    if not self.ndim or known(self.numel() == 0):
        return self.clone(), aten.zeros(self._shape, dtype=dtypes.int64)

    def step(best: Any, row: Any) -> Any:
        wins = beats(row[0], best[0]) | row[0].isnan()
        return (tuple(aten.where(wins, new, old) for new, old in zip(row, best, strict=True)),) * 2

    rows = self.movedim(dim, 0)
    start = rows[0].clone(), aten.zeros(rows._shape[1:], dtype=dtypes.int64)
    found = scan(step, start, (rows, aten.arange(rows._shape[0])))[1]
    return tuple(each.movedim(0, dim).contiguous() for each in found)


rewrite("cummax")(partial(_records, aten.ge))
rewrite("cummin")(partial(_records, aten.le))


@lowering("topk")
def _topk(graph: Builder, x: Value, count: int, dim: int, largest: bool, _: bool = True) -> Any:
    if not x.ndim:
        return x, graph.constant(0)
    axis = wrap_dim(dim, x.ndim)

    def ranked(keys: Value, count: int) -> Any:
        results, sizes = [keys.dtype, dtypes.int64], graph.ints([count])
        return graph.op("TopK", keys, sizes, dtype=results, axis=axis, largest=int(largest))

    def with_nan() -> list[Value]:
        # Ties keep their order, so a second sort can move NaN past infinity.
        is_nan, taken = math.isnan(x), partial(graph.op, "GatherElements", axis=axis)
        order = ranked(math.where(is_nan, inf, x), x.shape[axis])[1]
        order = taken(order, ranked(taken(is_nan, order), count)[1])
        return [taken(x, order), order]

    is_plain = x.dtype.kind != "f" or _count(graph, math.isnan(x), range(x.ndim), False) == 0
    return graph.branch(is_plain, lambda: ranked(x, count), with_nan)


@lowering("sort.stable")
def _(graph: Builder, x: Value, stable: Any, dim: int, descending: bool) -> Any:
    return _topk(graph, x, x.shape[dim] if x.ndim else 1, dim, descending)


@lowering("unique_dim")
def _(graph: Builder, x: Value, dim: int, *_: Any) -> Any:
    dim = wrap_dim(dim, x.ndim)
    others = [each for each in range(x.ndim) if each != dim]
    length, width = x.shape[dim], prod(x.shape[each] for each in others)
    rows = graph.reshape(graph.transpose(x, [dim, *others]), (length, width))
    tie_break = graph.expand(graph.constant(0), (length, 1))
    if x.dtype.kind == "f":
        # Each element ranks by whether it is NaN and then by its value. A row with NaN equals none.
        rows = rows.to(dtypes.float64)
        is_nan = math.isnan(rows)
        pairs = graph.packed(Complex(rows.like(is_nan), math.where(is_nan, 0, rows)))
        places = graph.unsqueeze(graph.arange(length), 1)
        tie_break = math.where(_count(graph, is_nan, [1], True) > 0, places, 0)
        rows = graph.reshape(pairs, (length, 2 * width))
    else:
        rows = rows.to(dtypes.int64)
    keys = graph.concat([rows, rows.like(tie_break)], 1)
    firsts, inverse, counts = graph.branch(
        length > 0,
        lambda: graph.op("Unique", keys, axis=0, dtype=[keys.dtype, *[dtypes.int64] * 3])[1:],
        lambda: [graph.ints(())] * 3,
    )
    values = graph.gather(x, firsts, dim)
    # A result that was not asked for may be empty.
    pairs = zip((inverse, counts), graph.result[1:], strict=True)
    return values, *(graph.ints(()) if known(fake.numel() == 0) else each for each, fake in pairs)


def _runs(values: Tensor, order: Any, shape: Any, *wanted: bool) -> Any:
    """The runs in a vector, which `order` has taken from a tensor of `shape`."""
    is_first = (aten.arange(values._shape[0]) == 0) | (values != values.roll(1))
    starts, runs = is_first.nonzero().squeeze(1), is_first.cumsum(0) - 1
    ends = aten.cat([starts, starts.new_full((1,), values._shape[0])])[1:]
    inverse = (runs if order is None else runs.scatter(0, order, runs)).view(shape)
    pairs = zip((inverse, ends - starts), wanted, strict=True)
    return values[starts], *(each if wants else runs.new_empty(0) for each, wants in pairs)


@rewrite("_unique2")
def _(self: Tensor, _: bool, *wanted: bool) -> Any:
    values, order = self.reshape(-1).sort()  # since ONNX's own operator is lost with a NaN
    return _runs(values, order, self._shape, *wanted)


@rewrite("unique_consecutive")
def _(self: Tensor, inverse: bool, counts: bool, dim: int | None) -> Any:
    if dim is not None and self.ndim != 1:
        return NotImplemented
    return _runs(self.reshape(-1), None, self._shape, inverse, counts)


@lowering("searchsorted.Tensor")
def _(graph: Builder, edges: Value, values: Value, *options: Any) -> Any:
    _, right, side, sorter = options
    length, common = edges.shape[-1], promote_types(edges.dtype, values.dtype)
    take = partial(graph.op, "Gather" if edges.ndim == 1 else "GatherElements", axis=edges.ndim - 1)
    zeros = graph.expand(graph.constant(0), values.shape)
    edges, values = (edges if sorter is None else take(edges, sorter)).to(common), values.to(common)

    def precedes(x: Value, y: Value) -> Any:
        return (x < y) | (math.isnan(y) & ~math.isnan(x))

    def halve(_: Value, counts: Value, stride: Value) -> list[Value]:
        trial = math.minimum(counts + stride, length)
        last = take(edges, trial - 1)
        passes = ~precedes(values, last) if right or side == "right" else precedes(last, values)
        return [math.where(passes, trial, counts), stride / 2]

    bits = graph.constant(2 ** np.arange(63)) <= length
    steps = _count(graph, bits, [0], False)
    return graph.repeat(steps, halve, zeros, (steps.like(1) << steps) / 2)[0]
