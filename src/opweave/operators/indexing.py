"""Indexing with tensors of positions and with masks."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels import elementwise
from opweave.kernels import indexing as loops
from opweave.kernels.rows import contiguous
from opweave.operators.declare import UNKNOWN, Expose, Spec, composite, mutation, primitive
from opweave.operators.declare.batching import Batch

Indices = Sequence[Tensor | None]
POSITION_DTYPES = (dtypes.int64, dtypes.int32)
# What an operator that only moves elements reads them by.
SOURCES = ("self", "index", "mask")
_DYNAMIC = (Tag.dynamic_output_shape,)
_ALL = slice(None)
# From this many elements, merging the indices into one for a native loop pays.
_MERGED_FROM = 4096


def is_mask(index: Tensor) -> bool:
    return index._dtype is dtypes.bool or index._dtype is dtypes.uint8


def check_same_dtype(self: Tensor, source: Tensor) -> None:
    if self._dtype is not source._dtype:
        raise RuntimeError(f"the source is {source._dtype}, but the destination is {self._dtype}")


def _check_bool(mask: Tensor) -> None:
    if mask._dtype is not dtypes.bool:
        raise RuntimeError(f"the mask must be torch.bool, not {mask._dtype}")


def _check_long(index: Tensor) -> None:
    if index._dtype is not dtypes.int64:
        raise RuntimeError(f"the index must be torch.int64, not {index._dtype}")


def _common_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return geometry.broadcast_shapes(*shapes)
    except RuntimeError:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise IndexError(f"indices of shapes {listed} could not be broadcast together") from None


def _indexed_shape(self: Tensor, indices: Indices) -> Shape:
    """The shape of `self[indices]`. A mask makes one size `UNKNOWN`."""
    shape, dim, has_mask = self._shape, 0, False
    dims: list[int] = []
    shapes: list[Shape] = []
    for each in indices:
        masks = each is not None and is_mask(each)
        end = dim + (len(each._shape) if each is not None and masks else 1)
        if end > len(shape):
            raise IndexError(f"too many indices for tensor of dimension {len(shape)}")
        if each is not None:
            if masks and (not each._shape or each._shape != shape[dim:end]):
                raise IndexError(
                    f"the shape of the mask {list(each._shape)} does not match that of the "
                    f"indexed tensor {list(shape)} from dimension {dim}"
                )
            if each._dtype is dtypes.uint8:
                warnings.warn("indexing with torch.uint8 is deprecated: use bool", stacklevel=2)
            elif not masks and each._dtype not in POSITION_DTYPES:
                raise IndexError(
                    f"tensors used as indices must be long, int, byte or bool, not {each._dtype}"
                )
            has_mask |= masks
            dims += range(dim, end)
            shapes.append((1,) if masks else each._shape)
        dim = end
    if not dims:
        raise IndexError("at least one index must be a tensor")
    common = shapes[0] if len(shapes) == 1 else _common_shape(shapes)
    if has_mask:
        common = (*common[:-1], UNKNOWN)
    if dims[-1] - dims[0] < len(dims):
        result = (*shape[: dims[0]], *common, *shape[dims[-1] + 1 :])
    else:
        result = (*common, *[size for dim, size in enumerate(shape) if dim not in dims])
    if len(result) > geometry.MAX_DIMS:
        raise IndexError(f"a tensor has at most {geometry.MAX_DIMS} dimensions, not {len(result)}")
    return result


def _positions(array: Array, indices: Sequence[Array | None]) -> tuple[Array, list[Any]]:
    """The same selection as a NumPy key without masks, and the view of `array` that it indexes."""
    key: list[Any] = []
    for each in indices:
        if each is None or each.dtype.kind == "i":
            key.append(_ALL if each is None else each)
            continue
        dim = len(key)
        if array.flags.c_contiguous:
            sizes: Shape = (each.size,)
        else:  # dropping sizes of 1 copies nothing, and NumPy takes only 63 arrays as a key
            sizes = tuple([size for size in each.shape if size != 1]) or (1,)
        array = array.reshape(*array.shape[:dim], *sizes, *array.shape[dim + each.ndim :])
        each = each.reshape(sizes)
        key += each.nonzero()
    return array, key


def _merged(array: Array, key: list[Any]) -> tuple[Array, int, Array] | None:
    """A view, one of its axes, and positions along that axis that select what `key` does."""
    dims = [dim for dim, each in enumerate(key) if each is not _ALL]
    first, last = dims[0], dims[-1] + 1
    if len(dims) == 1:
        return array, first, key[first]
    if last - first != len(dims) or not array.flags.c_contiguous:
        return None
    sizes = array.shape[first:last]
    count = prod(_common_shape([key[dim].shape for dim in dims]))
    if not array.size or count * array.size < _MERGED_FROM * prod(sizes):
        return None
    flat, *others = (loops.checked(key[d], array.shape[d], d, from_end=True) for d in dims)
    for size, each in zip(sizes[1:], others, strict=True):
        flat = flat * size + each
    return array.reshape(*array.shape[:first], -1, *array.shape[last:]), first, np.asarray(flat)


@primitive(
    "index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
    expose=Expose.NOWHERE,
    tags=_DYNAMIC,
    casts=False,
    apart=SOURCES,
)
def index(self: Tensor, indices: Indices) -> Spec:
    return Spec(_indexed_shape(self, indices), self._dtype)


@index.kernel
def _(out: Spec, self: Array, indices: Sequence[Array | None]) -> Any:
    self, key = _positions(self, indices)
    merged = _merged(self, key)
    return self[tuple(key)] if merged is None else loops.take(*merged, from_end=True)


index.derivatives(
    self=lambda grad, self_shape, indices: grad.new_zeros(self_shape).index_put_(
        indices, grad, True
    )
)


@index.batching
def _(batch: Batch, self: Tensor, indices: Indices) -> Any:
    given = [each for each in indices if each is not None]
    first = next((place for place, each in enumerate(indices) if each is not None), 0)
    adjacent = all(each is not None for each in indices[first : first + len(given)])
    if not adjacent or any(each._dtype.kind in "bu" for each in given):
        return NotImplemented
    if not any(map(batch.maps, given)):
        return batch.call(self, [None, *indices])
    rank = max(map(batch.rank, given))
    aligned = [None if each is None else batch.aligned(each, rank) for each in indices]
    if batch.maps(self):
        examples = aten.arange(batch.size, device=self.device).view(batch.size, *(1,) * rank)
        self, aligned = self.movedim(0, first), [*aligned[:first], examples, *aligned[first:]]
    return aten.index(self, aligned).movedim(first, 0)


def _check_values_fit(values: Shape, shape: Shape) -> None:
    pairs = zip(reversed(values), reversed(shape), strict=False)
    if len(values) > len(shape) or not all(
        wanted is UNKNOWN or known(size == 1) or size == wanted or size == 1
        for size, wanted in pairs
    ):
        listed = ", ".join("*" if size is UNKNOWN else str(size) for size in shape)
        raise RuntimeError(
            f"shape mismatch: values of shape {list(values)} cannot be broadcast to the indexed "
            f"shape [{listed}]"
        )


@mutation(
    "index_put_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False)"
    " -> Tensor(a!)",
    functional=True,
)
def index_put_(self: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> None:
    _check_values_fit(values._shape, _indexed_shape(self, indices))
    if self._dtype is not values._dtype:
        given = [each for each in indices if each is not None]
        fills = len(given) == 1 and is_mask(given[0]) and not accumulate and values.numel() == 1
        if not fills:
            check_same_dtype(self, values)


def _selected_shape(array: Array, key: list[Any]) -> Shape:
    # Elements without bytes: NumPy checks the key and finds the shape, and moves nothing.
    return np.empty(array.shape, np.dtype([]))[(*key, ...)].shape


@index_put_.kernel
def _(self: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> None:
    values = elementwise.converted(loops.apart_from(self, values), self.dtype)
    target, key = _positions(self, indices)
    key = [each if each is _ALL else loops.apart_from(self, each) for each in key]
    if not accumulate:  # NumPy writes in the order of memory, and the last value has to stay
        key = [each if each is _ALL or each.ndim < 2 else contiguous(each) for each in key]
    merged = _merged(target, key)
    if merged is None:
        shape = _selected_shape(target, key)
    else:
        target, axis, places = merged
        before, after = target.shape[:axis], target.shape[axis + 1 :]
        shape, key = (*before, *places.shape, *after), [*[_ALL] * axis, places]
    _check_values_fit(values.shape, shape)
    if not accumulate and (merged is None or prod(shape) < _MERGED_FROM or not values.ndim):
        target[tuple(key)] = values
    elif merged is None:
        loops.combine_at("sum", target, tuple(key), values)
    else:
        places = loops.checked(places, target.shape[axis], axis, from_end=True)
        flat = (*before, places.size, *after)
        spread = np.broadcast_to(places.reshape(places.size, *[1] * len(after)), flat)
        source = np.broadcast_to(values, shape).reshape(flat)
        loops.scatter(target, axis, spread, source, "sum" if accumulate else None)


index_put_.derivatives(
    self=lambda grad, indices, accumulate: (
        grad if accumulate else grad.index_put(indices, grad.new_zeros(()))
    ),
)


def _stays(shape: Shape, indices: Indices) -> Tensor | None:
    """Which writes to `[indices]` no later one replaces, or None if none can be replaced."""
    given = [each for each in indices if each is not None]
    if all(is_mask(each) or known(each.numel() <= 1) for each in given):
        return None
    sizes: list[int] = []
    for each in indices:
        end = len(sizes) + (each.ndim if each is not None and is_mask(each) else 1)
        sizes += [1] if each is None else shape[len(sizes) : end]
    places = given[0].new_zeros((*sizes, *[1] * (len(shape) - len(sizes))), dtype=dtypes.int64)
    selection = aten.index.Tensor(places, indices)._shape
    turns = aten.arange(prod(selection), device=places.device).view(selection)
    return aten.index.Tensor(places.index_put(indices, turns), indices) == turns


@index_put_.derivative("values")
def _(grad: Tensor, indices: Indices, accumulate: bool) -> Tensor:
    selected = aten.index.Tensor(grad, indices)
    stays = None if accumulate else _stays(grad._shape, indices)
    return selected if stays is None else aten.where(stays, selected, 0)


@composite(
    "index_fill_.int_Tensor(Tensor(a!) self, int dim, Tensor index, Tensor value) -> Tensor(a!)",
    expose=Expose.METHOD,
    functional=True,
)
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    if index._dtype is not dtypes.int64:
        raise IndexError(f"the index must be torch.int64, not {index._dtype}")
    if index.ndim > 1 or value.ndim:
        raise RuntimeError(
            "expected a vector of indices and a value without dimensions, but got sizes "
            f"{list(index._shape)} and {list(value._shape)}"
        )
    indices = [*[None] * wrap_dim(dim, self.ndim), index]
    aten.index_put_(self if self._shape else self.unsqueeze(0), indices, value.to(self._dtype))
    return self


@composite(
    "index_fill_.int_Scalar(Tensor(a!) self, int dim, Tensor index, Scalar value) -> Tensor(a!)",
    expose=Expose.METHOD,
)
def index_fill_number(self: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    return index_fill_.body(self, dim, index, self.new_full((), value))


@composite("take(Tensor self, Tensor index) -> Tensor", casts=False, apart=SOURCES)
def take(self: Tensor, index: Tensor) -> Any:
    _check_long(index)
    return aten.index.Tensor(self.reshape(self.numel()), [index])


@composite(
    "put_(Tensor(a!) self, Tensor index, Tensor source, bool accumulate=False) -> Tensor(a!)",
    expose=Expose.METHOD,
    functional=True,
)
def put_(self: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    _check_long(index)
    if (count := index.numel()) != source.numel():
        raise IndexError(f"there are {count} indices for {source.numel()} values")
    dense = self.contiguous()
    dense.view(self.numel()).index_put_([index.reshape(count)], source.reshape(count), accumulate)
    return self if dense is self else self.copy_(dense)


@primitive(
    "nonzero(Tensor self) -> Tensor",
    expose=Expose.NOWHERE,
    tags=_DYNAMIC,
    casts=False,
    apart=SOURCES,
)
def nonzero_rows(self: Tensor) -> Spec:
    return Spec((UNKNOWN, self.ndim), dtypes.int64)


@nonzero_rows.kernel
def _(out: Spec, self: Array) -> Array:
    # NumPy is fastest by far on a flat array of bools.
    rest = np.flatnonzero(self if self.dtype.kind == "b" else self != 0)
    rows = np.empty((rest.size, self.ndim), np.int64)
    for dim in range(self.ndim - 1, 0, -1):
        outer = rest // self.shape[dim]
        np.subtract(rest, outer * self.shape[dim], out=rows[:, dim])
        rest = outer
    rows[:, :1] = rest[:, None]
    return rows


nonzero_rows.derivatives()


@composite("nonzero_numpy(Tensor self) -> Tensor[]", expose=Expose.NOWHERE, out=False)
def nonzero_numpy(self: Tensor) -> list[Tensor]:
    rows = aten.nonzero(self if self._shape else self.unsqueeze(0))
    return [rows.select(1, dim) for dim in range(self.ndim or 1)]


composite("where(Tensor condition) -> Tensor[]", expose=Expose.FUNCTION, out=False)(
    nonzero_numpy.body
)


@tensor_method
@overridable
def nonzero(input: Tensor, *, as_tuple: bool = False, out: Tensor | None = None) -> Any:
    """The positions of the nonzero elements: a row for each, or a vector for each dimension."""
    if not isinstance(input, Tensor):
        raise TypeError(f"nonzero() takes a tensor, not {type(input).__name__}")
    if not as_tuple:
        return aten.nonzero.default(input) if out is None else aten.nonzero.out(input, out=out)
    if out is not None:
        raise TypeError("nonzero() can't take both as_tuple=True and out")
    return tuple(aten.nonzero_numpy(input))


@composite("argwhere(Tensor self) -> Tensor", out=False)
def argwhere(self: Tensor) -> Any:
    return aten.nonzero(self)


@primitive(
    "nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor",
    casts=False,
    apart=SOURCES,
)
def nonzero_static(self: Tensor, size: int, fill_value: int) -> Spec:
    geometry.check_shape((size, self.ndim))
    return Spec((size, self.ndim), dtypes.int64)


@nonzero_static.kernel
def _(out: Spec, self: Array, size: int, fill_value: int) -> Array:
    rows, found = out.allocate(), nonzero_rows.compute(out, self)[:size]
    rows[: len(found)], rows[len(found) :] = found, fill_value
    return rows


nonzero_static.derivatives()


@overridable
def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """The coordinates in a tensor of `shape` of positions in its flattened form."""
    if not isinstance(indices, Tensor) or indices._dtype.kind not in "iu":
        raise TypeError(
            f"indices must be an integer tensor, not {getattr(indices, 'dtype', indices)}"
        )
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"shape must be an integer or a sequence of integers, not {shape!r}")
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape {list(sizes)} has a negative size")
    flat = indices.to(dtypes.int64)
    return tuple(flat // prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes))


@composite(
    "masked_select(Tensor self, Tensor mask) -> Tensor", tags=_DYNAMIC, casts=False, apart=SOURCES
)
def masked_select(self: Tensor, mask: Tensor) -> Any:
    _check_bool(mask)
    shape = geometry.broadcast_shapes(self._shape, mask._shape, (1,))
    return aten.index.Tensor(self.expand(shape), [mask.expand(shape)])


@primitive("masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor", inplace=True)
def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Spec:
    _check_bool(mask)
    check_same_dtype(self, source)
    return Spec(geometry.broadcast_shapes(self._shape, mask._shape), self._dtype)


@masked_scatter.kernel
def _(out: Spec, self: Array, mask: Array, source: Array) -> Array:
    mask = np.broadcast_to(mask, out.shape)
    if (count := np.count_nonzero(mask)) > source.size:
        raise RuntimeError(f"the mask selects {count} elements, but the source has {source.size}")
    result = out.allocate()
    elementwise.copy(result, self)
    result[mask] = source.reshape(-1)[:count]
    return result


@masked_scatter.derivative("source")
def _(grad: Tensor, mask: Tensor, source_shape: Shape) -> Any:
    used = grad.masked_select(mask)
    whole = grad.new_zeros((prod(source_shape),))
    return whole.slice_scatter(used, 0, 0, used._shape[0]).view(source_shape)


masked_scatter.derivatives(self=lambda grad, mask: aten.masked_fill(grad, mask, 0))
