"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from opweave.control_flow import scan
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Value
from opweave.operators.declare.reducing import reduced_dims


def _reduce(op_type: str, graph: Builder, x: Value, dim: Any, keepdim: bool, *_: Any) -> Any:
    # Counted from the end, which is how runtimes expect the axes of a norm.
    dims = (
        [each - x.ndim for each in reduced_dims(dim, x.ndim)]
        if op_type == "ReduceMean"
        else reduced_dims(dim, x.ndim)
    )
    return graph.reduce(op_type, x.to(graph.result._dtype.to_real()), dims, keepdim)


lowering("sum.dim_IntList", complex="parts")(partial(_reduce, "ReduceSum"))
lowering("mean.dim", complex="parts")(partial(_reduce, "ReduceMean"))
lowering("prod.dim_int")(partial(_reduce, "ReduceProd"))


def _count(graph: Builder, flags: Value, dims: Any, keepdim: bool) -> Any:
    return graph.reduce("ReduceSum", flags.to(dtypes.int64), dims, keepdim)


def _extreme(op_type: str, graph: Builder, x: Value, dim: Any, keepdim: bool) -> Any:
    result = graph.reduce(op_type, x, dims := reduced_dims(dim, x.ndim), keepdim)
    if x.dtype.kind != "f":
        return result
    # ONNX leaves open what becomes of NaN.
    return math.where(_count(graph, math.isnan(x), dims, keepdim) > 0, float("nan"), result)


lowering("amax")(partial(_extreme, "ReduceMax"))
lowering("amin")(partial(_extreme, "ReduceMin"))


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


@rewrite("linalg_vector_norm")
def _(self: Tensor, order: float, dim: Any, keepdim: bool, dtype: Any) -> Any:
    sizes = (self if dtype is None else self.to(dtype)).abs()
    dims = reduced_dims(dim, self.ndim)
    if order in (inf, -inf):
        return (aten.amax if order > 0 else aten.amin)(sizes, dims, keepdim)
    if order == 0:
        return (sizes != 0).sum(dims, keepdim).to(sizes._dtype)
    wide = sizes.to(dtypes.accumulator(sizes._dtype))
    return ((wide**order).sum(dims, keepdim) ** (1 / order)).to(sizes._dtype)


@rewrite("equal")
def _(self: Tensor, other: Tensor) -> Any:
    return self._shape == other._shape and (self == other).all().item()


@lowering("cumsum", complex="parts")
def _(graph: Builder, x: Value, dim: int, _: Any) -> Any:
    if not x.ndim:
        return x
    return graph.op(
        "CumSum", x.to(graph.result._dtype.to_real()), graph.constant(wrap_dim(dim, x.ndim))
    )


def _running(combine: Callable[..., Any], start: float, self: Tensor, dim: int) -> Any:
    if not self.ndim:
        return self.clone()
    rows = self.movedim(dim, 0)
    totals = scan(
        lambda total, row: (combine(total, row),) * 2, rows.new_full(rows._shape[1:], start), rows
    )
    return totals[1].movedim(0, dim).contiguous()


rewrite("logcumsumexp")(partial(_running, aten.logaddexp, -inf))


@rewrite("cumprod")
def _(self: Tensor, dim: int, dtype: Any) -> Any:
    return _running(
        aten.mul,
        1,
        self.to(dtype or (self._dtype if self._dtype.kind in "fc" else dtypes.int64)),
        dim,
    )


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
    axis, results = wrap_dim(dim, x.ndim), [x.dtype, dtypes.int64]
    keys = x
    if x.dtype.kind == "f":  # NaN ranks above infinity
        keys = math.where(math.isnan(x), inf, math.minimum(x, finfo(x.dtype).max))
    found = graph.op(
        "TopK", keys, graph.ints([count]), dtype=results, axis=axis, largest=int(largest)
    )
    return found if keys is x else (graph.op("GatherElements", x, found[1], axis=axis), found[1])


@lowering("sort.stable")
def _(graph: Builder, x: Value, stable: Any, dim: int, descending: bool) -> Any:
    return _topk(graph, x, x.shape[dim] if x.ndim else 1, dim, descending)


@lowering("unique_dim")
def _(graph: Builder, x: Value, dim: int, *_: Any) -> Any:
    results = [x.dtype, *[dtypes.int64] * 3]
    values, _, inverse, counts = graph.op("Unique", x, axis=dim, dtype=results)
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


@rewrite("searchsorted.Tensor")
def _(edges: Tensor, values: Tensor, narrow: bool, right: bool, side: Any, sorter: Any) -> Any:
    # Counting needs no order, so the sorter is of no use.
    edges = edges if edges.ndim == 1 else edges.unsqueeze(-2)
    beyond = (
        edges > values.unsqueeze(-1) if right or side == "right" else edges >= values.unsqueeze(-1)
    )
    return (~beyond).sum(-1, dtype=dtypes.int32 if narrow else dtypes.int64)
