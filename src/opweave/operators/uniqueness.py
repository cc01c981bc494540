"""Distinct elements and slices. Each NaN is distinct from everything."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import wrap_dim
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import sort as orders
from opweave.kernels.reduce import widened
from opweave.operators.declare import UNKNOWN, Expose, Spec, primitive
from opweave.operators.declare.reducing import check_kind

_FLAGS = "bool return_inverse=False, bool return_counts=False"
_RESULTS = "(Tensor, Tensor, Tensor)"
_TAGS = (Tag.dynamic_output_shape,)


def _describe(self: Tensor, inverse: bool, counts: bool, dim: int | None) -> tuple[Spec, ...]:
    check_kind(self._dtype, "buif", NotImplementedError)
    if dim is None:
        shapes = [(UNKNOWN,), self._shape if inverse else (0,), (UNKNOWN if counts else 0,)]
    else:
        length, dim = self.size(dim), wrap_dim(dim, self.ndim)
        values = [UNKNOWN if each == dim else size for each, size in enumerate(self._shape)]
        shapes = [tuple(values), (length,), (UNKNOWN,)]
    return tuple(map(Spec, shapes, (self._dtype, dtypes.int64, dtypes.int64)))


def _runs(
    x: Array, inverse: bool, counts: bool, dim: int | None, *, sort: bool
) -> tuple[Array, ...]:
    """The first of each run of equal items, the run that each item is in, and the runs' lengths."""
    items = x.reshape(-1) if dim is None else np.moveaxis(x, dim, 0)
    rows = widened(items).reshape(len(items), prod(items.shape[1:]))
    order = None
    if sort and dim is None and not inverse:  # places would take eight bytes for each element
        items = np.sort(rows[:, 0], kind="stable" if rows.itemsize == 1 else None)
        rows = items[:, None]
    elif sort and rows.size:
        order = orders.order(rows[:, 0]) if rows.shape[1] == 1 else np.lexsort(rows.T[::-1])
        rows = rows[order]
    is_first = np.ones(len(items), bool)
    is_first[1:] = (rows[1:] != rows[:-1]).any(1)
    starts = np.flatnonzero(is_first)
    membership, lengths = np.empty(0, np.int64), np.empty(0, np.int64)
    if inverse or dim is not None:
        membership = np.empty(len(items), np.int64)
        membership[... if order is None else order] = is_first.cumsum() - 1
    if counts or dim is not None:
        lengths = np.diff(starts, append=len(items))
    firsts = items[starts if order is None else order[starts]]
    return np.moveaxis(firsts, 0, dim or 0), membership, lengths


_elements = primitive(
    f"_unique2(Tensor self, bool sorted=True, {_FLAGS}) -> {_RESULTS}", tags=_TAGS
)(lambda self, sorted, inverse, counts: _describe(self, inverse, counts, None))
_elements.kernel(lambda out, x, sorted, inverse, counts: _runs(x, inverse, counts, None, sort=True))

_slices = primitive(
    f"unique_dim(Tensor self, int dim, bool sorted=True, {_FLAGS}) -> {_RESULTS}",
    expose=Expose.NOWHERE,
    tags=_TAGS,
)(lambda self, dim, *flags: _describe(self, True, True, dim))
_slices.kernel(lambda out, x, dim, *flags: _runs(x, True, True, dim, sort=True))

_consecutive = primitive(
    f"unique_consecutive(Tensor self, {_FLAGS}, int? dim=None) -> {_RESULTS}",
    expose=Expose.NOWHERE,
    tags=_TAGS,
)(_describe)
_consecutive.kernel(lambda out, *args: _runs(*args, sort=False))


def _requested(results: tuple[Tensor, ...], inverse: bool, counts: bool) -> Any:
    kept = [each for each, wanted in zip(results, (True, inverse, counts), strict=True) if wanted]
    return tuple(kept) if len(kept) > 1 else kept[0]


@tensor_method
@overridable
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in rising order.

    On request, also the position of each input among them, and how often each occurs.
    """
    flags = (sorted, return_inverse, return_counts)
    results = aten._unique2(input, *flags) if dim is None else aten.unique_dim(input, dim, *flags)
    return _requested(results, return_inverse, return_counts)


@tensor_method
@overridable
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Like `unique`, but merges only neighbours and keeps their order."""
    results = aten.unique_consecutive(input, return_inverse, return_counts, dim)
    return _requested(results, return_inverse, return_counts)
