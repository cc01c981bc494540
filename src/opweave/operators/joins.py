"""Joining tensors along a dimension."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import devices, geometry, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, Strides, wrap_dim
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels import elementwise
from opweave.operators.declare import Spec, composite, primitive
from opweave.operators.declare.batching import Batch

# From this many bytes in an average piece, threads repay a call for each piece.
_THREADED_FROM = 1 << 17
_PIECES = ("tensors",)


def channels_last_format(tensor: Tensor) -> devices.memory_format | None:
    """The format of a batch of images or volumes whose channels are innermost, gaps or not."""
    shape, strides = tensor._shape, tensor._strides
    if strides is None or len(shape) not in (4, 5):
        return None
    layout, reach = devices.channels_last if len(shape) == 4 else devices.channels_last_3d, 1
    for dim in reversed(geometry.format_order(layout, len(shape))):
        if geometry.typical(strides[dim]) < geometry.typical(reach) or known(shape[dim] == 0):
            return None
        reach = strides[dim] * shape[dim]
    return layout


def strides_in(layout: devices.memory_format | None, shape: Shape) -> Strides | None:
    if layout is None:
        return None
    return geometry.ordered_strides(shape, geometry.format_order(layout, len(shape)))


def in_layout_of(model: Tensor, result: Tensor) -> Tensor:
    """`result`, with its channels innermost if those of `model` are."""
    layout = channels_last_format(model)
    return result if layout is None else result.contiguous(memory_format=layout)


def _is_placeholder(shape: Shape) -> bool:
    """An empty vector may be joined to tensors of any shape."""
    return len(shape) == 1 and known(shape[0] == 0)


@primitive("cat(Tensor[] tensors, int dim=0) -> Tensor", apart=_PIECES)
def cat(tensors: list[Tensor], dim: int) -> Spec:
    if not tensors:
        raise ValueError("expected a non-empty list of tensors")
    dtype, first, total = tensors[0]._dtype, None, 0
    has_matrix = None
    for position, tensor in enumerate(tensors):
        shape = tensor._shape
        if tensor._dtype is not dtype:
            dtype = promotion.promote_types(dtype, tensor._dtype)
        if len(shape) < 2:
            if not shape:
                raise RuntimeError(f"the zero-dimensional tensor {position} can't be concatenated")
            if has_matrix is None:
                has_matrix = any(each.ndim > 1 for each in tensors)
            # Beside a matrix, a vector of symbolic length can only be an empty one.
            if _is_placeholder(shape) or (has_matrix and shape[0] == 0):
                continue
        if first is None:
            first, dim = shape, wrap_dim(dim, len(shape))
            before, after = shape[:dim], shape[dim + 1 :]
        elif len(shape) != len(first) or shape[:dim] != before or shape[dim + 1 :] != after:
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}: expected {list(first)} "
                f"but got {list(shape)} for tensor number {position}"
            )
        total += shape[dim]
    if first is None:
        return Spec((0,), dtype)
    shape, layout = (*before, total, *after), channels_last_format(tensors[0])
    if layout is None or not all(map(channels_last_format, tensors)):
        return Spec(shape, dtype)
    return Spec(shape, dtype, strides_in(layout, shape))


@cat.kernel
def _(out: Spec, tensors: list[Array], dim: int) -> Array:
    result, pieces = out.allocate(), [each for each in tensors if each.size]
    if result.nbytes < _THREADED_FROM * len(pieces):
        return np.concatenate(pieces, dim, result, casting="unsafe")
    start, outer = 0, (slice(None),) * (dim % result.ndim)
    for piece in pieces:
        elementwise.copy(result[*outer, start : start + piece.shape[dim]], piece)
        start += piece.shape[dim]
    return result


@cat.derivative("tensors")
def _(grad: Tensor, tensors_shape: list[Shape], dim: int) -> list[Tensor]:
    sizes = [shape[dim] for shape in tensors_shape if not _is_placeholder(shape)]
    pieces = iter(grad.split_with_sizes(sizes, dim) if sizes else ())
    return [grad.new_zeros(0) if _is_placeholder(each) else next(pieces) for each in tensors_shape]


@cat.batching
def _(batch: Batch, tensors: list[Tensor], dim: int) -> Any:
    pieces = [batch.leading(each) for each in tensors]
    kept = [each for each in pieces if not _is_placeholder(each._shape[1:])]
    return batch.call(kept, dim + (dim >= 0)) if kept else NotImplemented


def joined(tensors: list[Tensor], dim: int) -> Any:
    return aten.cat.default.call((tensors, dim))


for _name in ("concat", "concatenate"):
    composite(f"{_name}(Tensor[] tensors, int dim=0) -> Tensor", apart=_PIECES)(joined)


def _first(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        raise RuntimeError("expected a non-empty list of tensors")
    return tensors[0]


@composite("stack(Tensor[] tensors, int dim=0) -> Tensor", apart=_PIECES)
def stack(tensors: list[Tensor], dim: int) -> Any:
    shape = _first(tensors)._shape
    for position, tensor in enumerate(tensors):
        if tensor._shape != shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(shape)} at entry 0 "
                f"and {list(tensor._shape)} at entry {position}"
            )
    dim = wrap_dim(dim, len(shape) + 1)
    if dim == len(shape):
        return joined([each.unsqueeze(dim) for each in tensors], dim)
    stacked = (*shape[:dim], len(tensors), *shape[dim:])
    return aten._unsafe_view.default.call((joined(tensors, dim), stacked))


@composite("hstack(Tensor[] tensors) -> Tensor", apart=_PIECES)
def hstack(tensors: list[Tensor]) -> Any:
    return joined(aten.atleast_1d(tensors), 1 if _first(tensors).ndim > 1 else 0)


@composite("vstack(Tensor[] tensors) -> Tensor", apart=_PIECES)
def vstack(tensors: list[Tensor]) -> Any:
    _first(tensors)
    return joined(aten.atleast_2d(tensors), 0)


composite("row_stack(Tensor[] tensors) -> Tensor", apart=_PIECES)(vstack.body)


@composite("dstack(Tensor[] tensors) -> Tensor", apart=_PIECES)
def dstack(tensors: list[Tensor]) -> Any:
    _first(tensors)
    return joined(aten.atleast_3d(tensors), 2)


@composite("column_stack(Tensor[] tensors) -> Tensor", apart=_PIECES)
def column_stack(tensors: list[Tensor]) -> Any:
    return hstack.body([t if t.ndim > 1 else t.reshape(t.numel(), 1) for t in tensors])
