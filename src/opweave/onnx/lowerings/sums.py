"""Sums and products. Runtimes add one element after another, so long sums need wider floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any

from opweave.control_flow import scan
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Value
from opweave.operators.declare.reducing import reduced_dims

# The longest sums in float32. Along the last axes, runtimes keep a partial sum in each lane.
_LONGEST_CHAIN = 2**10
LONGEST_ROW = 2**14


def _accumulator(dtype: dtypes.dtype, count: int, longest: int) -> dtypes.dtype:
    return dtypes.accumulator(dtype) if known(count <= longest) else dtypes.float64


def _widened(x: Value, shape: Shape, dims: Sequence[int]) -> tuple[Value, int]:
    """Floats in the type to sum them in, and how many make each sum."""
    count, is_row = prod(shape[each] for each in dims), min(dims) + len(dims) == len(shape)
    return x.to(_accumulator(x.dtype, count, LONGEST_ROW if is_row else _LONGEST_CHAIN)), count


def average(
    graph: Builder, x: Value, shape: Shape, dims: Sequence[int], keepdim: bool = True
) -> Any:
    """`dims` count from the start, since some runtimes ignore others when the input is empty."""
    if not dims:
        return x
    wide, count = _widened(x, shape, dims)
    if known(count > 0):
        return x.like(graph.reduce("ReduceMean", wide, dims, keepdim))
    return x.like(graph.reduce("ReduceSum", wide, dims, keepdim) / count)  # NaN for no elements


@lowering("mean.dim", complex="parts")
def _(graph: Builder, x: Value, dim: Any, keepdim: bool, _: Any) -> Any:
    dims = reduced_dims(dim, x.ndim)
    return average(graph, x.to(graph.result._dtype.to_real()), x.shape, dims, keepdim)


def _whole_sum(graph: Builder, x: Value, shape: Shape, dims: Sequence[int], keepdim: bool) -> Any:
    """The last of the running sums. Runtimes would round the terms of `ReduceSum` to floats."""
    for dim in dims:
        padded = graph.op("Pad", x, graph.ints([int(i == dim) for i in range(2 * len(shape))]))
        x = graph.slice(graph.op("CumSum", padded, graph.constant(dim)), dim, -1, 2**62)
    return x if keepdim else graph.squeeze(x, *dims)


@lowering("sum.dim_IntList", complex="parts")
def _(graph: Builder, x: Value, dim: Any, keepdim: bool, _: Any) -> Any:
    shape, dims = x.shape, reduced_dims(dim, x.ndim)
    terms = x.to(graph.result._dtype.to_real())
    if not dims:
        return terms
    if terms.dtype.kind == "f":
        return graph.reduce("ReduceSum", _widened(terms, shape, dims)[0], dims, keepdim)
    if x.dtype.kind != "f" and x.dtype.itemsize < 4:
        return graph.reduce("ReduceSum", terms.to(dtypes.int64), dims, keepdim)
    return _whole_sum(graph, terms.to(dtypes.int64), shape, dims, keepdim)


def is_float_dot(x: Tensor, y: Tensor) -> bool:
    return x.ndim == y.ndim == 1 and x._dtype.kind == "f"


@lowering("dot", "matmul", when=is_float_dot)
def _(graph: Builder, x: Value, y: Value) -> Any:
    wide = _accumulator(x.dtype, x.shape[0], LONGEST_ROW)
    return graph.reduce("ReduceSum", x.to(wide) * y, [0], False)


@lowering("cumsum", complex="parts")
def _(graph: Builder, x: Value, dim: int, _: Any) -> Any:
    if not x.ndim:
        return x
    terms, dim = x.to(graph.result._dtype.to_real()), wrap_dim(dim, x.ndim)
    if terms.dtype.kind == "f":
        terms = terms.to(_accumulator(terms.dtype, x.shape[dim], _LONGEST_CHAIN))
    return graph.op("CumSum", terms, graph.constant(dim))


def _running(combine: Callable[..., Any], start: float, self: Tensor, dim: int) -> Any:
    """`start` and the running totals, along a first dimension, which a scan needs to have rows."""
    rows = self.movedim(dim, 0)
    rows = rows.double() if self._dtype.kind == "f" else rows
    first = rows.new_full(rows._shape[1:], start)
    rows = aten.cat([first.unsqueeze(0), rows])
    return scan(lambda total, row: (combine(total, row),) * 2, first, rows)[1].to(self._dtype)


def _scanned(combine: Callable[..., Any], start: float, self: Tensor, dim: int) -> Any:
    if not self.ndim:
        return self.clone()
    return _running(combine, start, self, dim)[1:].movedim(0, dim).contiguous()


def _factors(self: Tensor, dtype: dtypes.dtype | None) -> Any:
    return self.to(dtype or (self._dtype if self._dtype.kind in "fc" else dtypes.int64))


rewrite("logcumsumexp")(partial(_scanned, aten.logaddexp, -inf))
rewrite("cumprod")(lambda self, dim, dtype: _scanned(aten.mul, 1, _factors(self, dtype), dim))


@lowering("prod.dim_int", when=lambda x, dim, keepdim, dtype: (dtype or x._dtype).kind == "f")
def _(graph: Builder, x: Value, dim: int, keepdim: bool, _: Any) -> Any:
    if not (dims := reduced_dims(dim, x.ndim)):
        return x
    wide = _widened(x.to(graph.result._dtype), x.shape, dims)[0]
    return graph.reduce("ReduceProd", wide, dims, keepdim)


@rewrite("prod.dim_int")
def _(self: Tensor, dim: int, keepdim: bool, dtype: dtypes.dtype | None) -> Any:
    if not self.ndim:
        return _factors(self, dtype).clone()
    total = _running(aten.mul, 1, _factors(self, dtype), dim)[-1]
    return total.unsqueeze(dim) if keepdim else total


def _spread(name: str, self: Tensor, dim: Any, correction: Any, keepdim: bool) -> Any:
    """In float64, as eager calls are: the rounding of a large mean would swamp a small spread."""
    wide = dtypes.complex128 if self.is_complex() else dtypes.float64
    if self._dtype is wide:
        return NotImplemented
    spread = getattr(aten, name)(self.to(wide), dim, correction=correction, keepdim=keepdim)
    return spread.to(self._dtype.to_real())


rewrite("var.correction")(partial(_spread, "var"))
rewrite("std.correction")(partial(_spread, "std"))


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
