"""Gathering and scattering."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf, nan, prod
from typing import Any

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.symbolic import SymBool, sym_max
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.core.type_info import iinfo
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.lowerings.shapes import broadcast
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Value
from opweave.operators.indexing import is_mask
from opweave.operators.predicates import _check


def _has_no_mask(_: Tensor, indices: Sequence[Any], *rest: Any) -> bool:
    return not any(each is not None and is_mask(each) for each in indices)


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    return [
        part
        for each in indices
        for part in (each.nonzero().unbind(1) if each is not None and is_mask(each) else [each])
    ]


def _layout(indices: Sequence[Any], rank: int) -> tuple[list[int], list[int], int]:
    """The dimensions with an index, the others, and how many of those precede in the result."""
    chosen = [dim for dim, each in enumerate(indices) if each is not None]
    is_block = chosen == list(range(chosen[0], chosen[-1] + 1))
    return chosen, [dim for dim in range(rank) if dim not in chosen], chosen[0] if is_block else 0


def _from_start(graph: Builder, index: Value) -> Any:
    """`index` with what is negative out of range. ONNX would count that from the end."""
    source = index.node and index.node.op_type
    if source in ("ArgMax", "ArgMin", "TopK") and index is index.node.outputs[-1]:
        return index
    if source == "Expand":
        result = graph.op("Expand", _from_start(graph, index.node.inputs[0]), index.node.inputs[1])
    else:
        result = math.where(index < 0, iinfo(dtypes.int64).max, index.to(dtypes.int64))
    result.shape = index.shape
    return result


@lowering("embedding", complex="parts")
def _(graph: Builder, weight: Value, indices: Value, *_: Any) -> Any:
    return graph.op("Gather", weight, _from_start(graph, indices), axis=0)


@lowering("index_select", complex="parts")
def _(graph: Builder, x: Value, dim: int, index: Value) -> Any:
    if not x.ndim:
        return x
    return graph.gather(x, _as_vector(graph, _from_start(graph, index)), wrap_dim(dim, x.ndim))


@lowering("index.Tensor", when=_has_no_mask, complex="parts")
def _(graph: Builder, x: Value, indices: Sequence[Any]) -> Any:
    chosen, others, place = _layout(indices, x.ndim)
    if len(chosen) == 1:
        return graph.gather(x, indices[chosen[0]], chosen[0])
    rank = graph.result.ndim - len(others)
    shape = graph.result._shape[place : place + rank]
    columns = [
        graph.unsqueeze(broadcast(graph, indices[i].to(dtypes.int64), shape), -1) for i in chosen
    ]
    picked = graph.op("GatherND", graph.transpose(x, chosen + others), graph.concat(columns, -1))
    order = [*range(rank, rank + place), *range(rank), *range(rank + place, graph.result.ndim)]
    return graph.transpose(picked, order)


@rewrite("index.Tensor")
def _(self: Tensor, indices: Sequence[Any]) -> Any:
    return (
        NotImplemented if _has_no_mask(self, indices) else aten.index(self, _without_masks(indices))
    )


def _puts_rows(self: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool) -> bool:
    is_simple = len(indices) == 1 and indices[0] is not None and indices[0].ndim == 1
    return is_simple and not accumulate and _has_no_mask(self, indices) and values.ndim == self.ndim


@lowering("index_put", when=_puts_rows, complex="parts")
def _(graph: Builder, x: Value, indices: Sequence[Value], values: Value, _: bool) -> Any:
    rows = broadcast(graph, values, (*indices[0].shape, *x.shape[1:]))
    return graph.op("ScatterND", x, graph.unsqueeze(indices[0].to(dtypes.int64), 1), rows)


def _spread(values: Tensor, shape: Sequence[int]) -> Any:
    """`values.expand(shape)`, where only the data may tell whether a size is 1 or the new one."""
    for dim, (old, new) in enumerate(zip(values._shape[::-1], shape[::-1], strict=False)):
        fits = (old == new) | (old == 1)
        if isinstance(fits, SymBool) and fits.node.hint is None:
            _check(fits)
            values = values.index_select(-1 - dim, aten.arange(new).clamp(max=old - 1))
    return values.expand(shape)


@rewrite("index_put")
def _(self: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool) -> Any:
    given = [each for each in indices if each is not None]
    if len(given) == 1 and is_mask(given[0]) and known(values.numel() == 1):
        trailing = (
            self.ndim - given[0].ndim - next(i for i, x in enumerate(indices) if x is not None)
        )
        mask, value = given[0].bool()[..., *[None] * trailing], values.reshape(()).to(self._dtype)
        return aten.where(mask, self + value if accumulate else value, self)
    # The indexed dimensions become the rows of a matrix.
    indices = _without_masks(indices)
    chosen, others, place = _layout(indices, self.ndim)
    common = geometry.broadcast_shapes(*(indices[dim]._shape for dim in chosen))
    places: Any = 0
    fits: Any = True
    for dim in chosen:
        index, size = indices[dim].long(), self._shape[dim]
        places = places * size + aten.where(index < 0, index + size, index)
        fits = (index >= -size) & (index < size) & fits
    # An index that is out of range must not land in another row.
    places = aten.where(fits, places, iinfo(dtypes.int64).max)
    rest = [self._shape[dim] for dim in others]
    shape = (*rest[:place], *common, *rest[place:])
    values = _spread(values.reshape(values._shape[sym_max(values.ndim - len(shape), 0) :]), shape)
    values = values.movedim(list(range(place, place + len(common))), list(range(len(common))))
    places, values = places.reshape(prod(common)), values.reshape(prod(common), prod(rest))
    moved = self.permute(chosen + others)
    rows = moved.reshape(prod(moved._shape[: len(chosen)]), prod(rest))
    if accumulate:
        rows = aten.scatter_add(rows, 0, places.unsqueeze(1).expand(values._shape), values)
    else:
        rows = aten.index_put(rows, [places], values)
    return rows.view(moved._shape).movedim(list(range(self.ndim)), chosen + others).contiguous()


def _as_vector(graph: Builder, x: Value) -> Any:
    return x if x.ndim else graph.unsqueeze(x, 0)


@lowering("gather", complex="parts")
def _(graph: Builder, x: Value, dim: int, index: Value, _: bool) -> Any:
    operands = _as_vector(graph, x), _as_vector(graph, _from_start(graph, index))
    result = graph.op("GatherElements", *operands, axis=wrap_dim(dim, x.ndim))
    return result if index.ndim else graph.squeeze(result, 0)


def _scatter(
    graph: Builder, x: Value, dim: int, index: Value, source: Value, **options: str
) -> Any:
    updates = _as_vector(graph, source)
    for axis, (size, available) in enumerate(zip(index.shape, source.shape, strict=False)):
        updates = updates if known(size == available) else graph.slice(updates, axis, 0, size)
    target, places = _as_vector(graph, x), _as_vector(graph, _from_start(graph, index))
    if options:  # runtimes can't combine 16-bit floats
        target, updates = (each.to(dtypes.accumulator(x.dtype)) for each in (target, updates))
    scatter = partial(graph.op, "ScatterElements", axis=wrap_dim(dim, x.ndim))
    result = scatter(target, places, updates, **options)
    if options.get("reduction") in ("max", "min") and x.dtype.kind == "f":
        before, incoming = (math.isnan(each).to(dtypes.int64) for each in (target, updates))
        result = math.where(scatter(before, places, incoming, reduction="add") > 0, nan, result)
    return result if x.ndim else graph.squeeze(result, 0)


lowering("scatter.src", complex="parts")(_scatter)
lowering("scatter_add", since=16, complex="parts")(partial(_scatter, reduction="add"))
_REDUCTIONS = {"sum": (16, "add"), "prod": (16, "mul"), "amax": (18, "max"), "amin": (18, "min")}


@lowering("scatter_reduce", when=lambda *args: args[4] in _REDUCTIONS and args[5])
def _(graph: Builder, x: Value, dim: int, index: Value, source: Value, reduce: str, _: bool) -> Any:
    since, reduction = _REDUCTIONS[reduce]
    graph.require(since)
    return _scatter(graph, x, dim, index, source, reduction=reduction)


@rewrite("scatter_reduce")
def _(self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Any:
    if reduce == "mean":
        counts = aten.scatter_add(
            aten.full_like(self, include_self), dim, index, aten.ones_like(src)
        )
        total = aten.scatter_reduce(self, dim, index, src, "sum", include_self=include_self)
        return aten.div(
            total, counts.clamp(min=1), rounding_mode=None if self._dtype.kind == "f" else "floor"
        )
    if include_self:
        return NotImplemented
    limits = (
        (iinfo(self._dtype).min, iinfo(self._dtype).max)
        if self._dtype.kind in "iu"
        else (-inf, inf)
    )
    neutral = {"sum": 0, "prod": 1, "amax": limits[0], "amin": limits[1]}[reduce]
    return aten.scatter_reduce(
        self.scatter(dim, index, aten.full_like(src, neutral)), dim, index, src, reduce
    )


@lowering("nonzero")
def _(graph: Builder, x: Value) -> Any:
    found = graph.transpose(
        graph.op("NonZero", _as_vector(graph, x) != 0, dtype=dtypes.int64), (1, 0)
    )
    return found if x.ndim else graph.slice(found, 1, 0, 0)


@rewrite("nonzero_static")
def _(self: Tensor, size: int, fill_value: int) -> Any:
    filler = aten.full((size, self.ndim), fill_value, dtype=dtypes.int64)
    return aten.cat([self.nonzero(), filler]).index_select(0, aten.arange(size))


@rewrite("masked_scatter")
def _(self: Tensor, mask: Tensor, source: Tensor) -> Any:
    self, mask = aten.broadcast_tensors([self, mask])
    # Counted from 1, after a filler for the places before the first that is chosen.
    values = aten.cat([source.new_zeros(1), source.reshape(-1)])
    return aten.where(mask, values[mask.reshape(-1).cumsum(0)].view(self._shape), self)


def _size_from(count: Tensor) -> Any:
    _check((size := count.item()) >= 0)
    return size


@rewrite("repeat_interleave.Tensor")
def _(repeats: Tensor, size: int | None) -> Any:
    aten._assert_async((repeats >= 0).all(), "repeats can't be negative")
    places = aten.arange(_size_from(repeats.sum()) if size is None else size)
    return aten.searchsorted(repeats.cumsum(0), places, right=True).to(repeats._dtype)


@rewrite("bincount")
def _(self: Tensor, weights: Tensor | None, least: int) -> Any:
    self = self.long()
    size = _size_from(aten.cat([self + 1, self.new_full((1,), least)]).amax())
    if weights is not None and weights._dtype is not dtypes.float32:
        weights = weights.double()
    amounts = aten.ones_like(self) if weights is None else weights
    return aten.scatter_add(amounts.new_zeros((size,)), 0, self, amounts)
