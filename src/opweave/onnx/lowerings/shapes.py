"""Views, copies and joins. ONNX has no strides, so a view is a tensor like any other."""

from __future__ import annotations

from typing import Any

from opweave.core import geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic import sym_max
from opweave.core.tensor import Tensor
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Complex, Value

_END = 2**63 - 1


def is_same(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        known(m == n) for m, n in zip(first, second, strict=True)
    )


def broadcast(graph: Builder, x: Value, shape: Shape) -> Any:
    return x if x.shape is not None and is_same(x.shape, shape) else graph.expand(x, shape)


@lowering("alias", "detach", "clone", "lift_fresh", "_to_copy", complex="whole")
def _(graph: Builder, x: Any, *_: Any) -> Any:
    return x  # every result is converted to its dtype afterwards


@lowering("copy", complex="whole")
def _(graph: Builder, x: Any, source: Any, _: bool) -> Any:
    source = graph.tensor(source, x.dtype)
    if isinstance(source, Complex):
        return Complex(*(broadcast(graph, part, x.shape) for part in (source.real, source.imag)))
    return broadcast(graph, source, x.shape)


@lowering("view.default", "_unsafe_view", "squeeze", complex="parts")
def _(graph: Builder, x: Value, *_: Any) -> Any:
    shape = graph.result._shape
    return x if is_same(x.shape, shape) else graph.reshape(x, shape)


@lowering(
    "view.dtype",
    when=lambda x, dtype: (
        x._dtype.kind + dtype.kind in ("iu", "ui", "ii") and x._dtype.itemsize == dtype.itemsize
    ),
)
def _(graph: Builder, x: Value, dtype: Any) -> Any:
    return x.to(dtype)


@lowering("view_as_real", complex="whole")
def _(graph: Builder, x: Complex) -> Any:
    return graph.packed(x)


@lowering("view_as_complex")
def _(graph: Builder, x: Value) -> Any:
    return graph.unpacked(x)


@lowering("unsqueeze", complex="parts")
def _(graph: Builder, x: Value, dim: int) -> Any:
    return graph.unsqueeze(x, wrap_dim(dim, x.ndim + 1))


@lowering("permute", complex="parts")
def _(graph: Builder, x: Value, dims: Shape) -> Any:
    return graph.transpose(x, geometry.wrap_dims(dims, x.ndim))


@lowering("transpose", complex="parts")
def _(graph: Builder, x: Value, *dims: int) -> Any:
    first, second = (wrap_dim(each, x.ndim) for each in dims)
    return graph.transpose(x, [{first: second, second: first}.get(i, i) for i in range(x.ndim)])


@lowering("expand", complex="parts")
def _(graph: Builder, x: Value, *_: Any) -> Any:
    shape = graph.result._shape
    if is_same(x.shape, shape):
        return x
    pairs = zip((*[1] * (len(shape) - x.ndim), *x.shape), shape, strict=True)
    return graph.expand(x, [1 if known(old == new) else new for old, new in pairs])


@lowering("select", complex="parts")
def _(graph: Builder, x: Value, dim: int, index: int) -> Any:
    return graph.gather(x, index, wrap_dim(dim, x.ndim))


@lowering("slice", complex="parts")
def _(graph: Builder, x: Value, dim: int, start: Any, end: Any, step: int) -> Any:
    if is_same(x.shape, graph.result._shape):
        return x
    bounds = 0 if start is None else start, _END if end is None else end
    return graph.slice(x, wrap_dim(dim, x.ndim), *bounds, step)


@lowering("flip", complex="parts")
def _(graph: Builder, x: Value, dims: Shape) -> Any:
    for dim in geometry.wrap_dims(dims, x.ndim) if x.ndim else ():
        x = graph.slice(x, dim, -1, -_END, -1)
    return x


@lowering("unfold", complex="parts")
def _(graph: Builder, x: Value, dim: int, size: int, step: int) -> Any:
    if not (rank := x.ndim):
        return graph.expand(x, (size,))
    dim = wrap_dim(dim, rank)
    starts = graph.unsqueeze(graph.arange(graph.result._shape[dim]) * step, 1)
    windows = graph.gather(x, starts + graph.arange(size), dim)
    return graph.transpose(windows, [*range(dim + 1), *range(dim + 2, rank + 1), dim + 1])


@lowering("diagonal", complex="parts")
def _(graph: Builder, x: Value, offset: int, *dims: int) -> Any:
    row, column = geometry.wrap_dims(dims, x.ndim)
    *others, length = graph.result._shape
    matrices = graph.transpose(
        x, [*(i for i in range(x.ndim) if i not in (row, column)), row, column]
    )
    width = x.shape[column]
    places = graph.arange(length) * (width + 1) + (sym_max(-offset, 0) * width + sym_max(offset, 0))
    return graph.gather(graph.reshape(matrices, (*others, x.shape[row] * width)), places, -1)


def _stays_inside(x: Tensor, size: Shape, stride: Shape, offset: Any) -> bool:
    return (
        x.is_contiguous()
        and known(x._offset == 0)
        and bool(geometry.span(size, stride) + (offset or 0) <= x.numel())
    )


@lowering("as_strided", when=_stays_inside, complex="parts")
def _(graph: Builder, x: Value, size: Shape, stride: Shape, offset: Any) -> Any:
    places = graph.tensor(0 if offset is None else offset, graph.arange(0).dtype)
    for count, step in zip(size, stride, strict=True):
        places = graph.unsqueeze(places, -1) + graph.arange(count) * step
    return graph.gather(graph.reshape(x, (-1,)), places, 0)


@lowering("cat", complex="parts")
def _(graph: Builder, tensors: list[Value], dim: int) -> Any:
    result = graph.result
    dim = wrap_dim(dim, result.ndim)
    parts = [x for x in tensors if x.ndim == result.ndim and not known(x.shape[dim] == 0)]
    if not parts:
        return graph.expand(graph.constant(0, result._dtype.to_real()), result._shape)
    return graph.concat([each.to(result._dtype.to_real()) for each in parts], dim)


@lowering(
    "constant_pad_nd", complex="parts", when=lambda x, pad, value: not x.is_complex() or value == 0
)
def _(graph: Builder, x: Value, pad: Shape, value: Any) -> Any:
    if not pad:
        return x
    kept = [0] * (x.ndim - len(pad) // 2)
    return graph.op("Pad", x, graph.ints([*kept, *pad[-2::-2], *kept, *pad[::-2]]), x.like(value))


for _name, _upper in (("tril", 0), ("triu", 1)):

    @lowering(_name, complex="parts")
    def _(graph: Builder, x: Value, diagonal: int, upper: int = _upper) -> Any:
        return graph.op("Trilu", x, graph.squeeze(graph.ints([diagonal]), 0), upper=upper)


# What a write through a view becomes. Their own bodies would write through one again.


@rewrite("slice_scatter")
def _slice_scatter(self: Tensor, src: Tensor, dim: int, start: Any, end: Any, step: int) -> Any:
    dim, src = wrap_dim(dim, self.ndim), src.to(self._dtype)
    if known(step == 1):
        head = aten.slice(self, dim, 0, 0 if start is None else start)
        tail = aten.slice(self, dim, head._shape[dim] + src._shape[dim])
        return aten.cat([head, src, tail], dim)
    places = aten.slice(aten.arange(self._shape[dim]), 0, start, end, step)
    return aten.index_put(self, [*[None] * dim, places], src)


@rewrite("select_scatter")
def _(self: Tensor, src: Tensor, dim: int, index: int) -> Any:
    return _slice_scatter(self, src.unsqueeze(dim), dim, index, None, 1)


def _scattered(self: Tensor, src: Tensor, view: Any, *where: Any) -> Any:
    places = view(aten.arange(self.numel()).view(self._shape), *where)
    return aten.index_put(self.reshape(-1), [places], src.to(self._dtype)).view(self._shape)


@rewrite("diagonal_scatter")
def _(self: Tensor, src: Tensor, *where: int) -> Any:
    return _scattered(self, src, aten.diagonal, *where)


@rewrite("as_strided_scatter")
def _(self: Tensor, src: Tensor, *where: Any) -> Any:
    if not _stays_inside(self, *where):
        raise NotImplementedError("ONNX can't express a write through as_strided of a view")
    return _scattered(self, src, aten.as_strided, *where)
