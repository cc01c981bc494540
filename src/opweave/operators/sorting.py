"""Sorting, and the first few elements of a sorted order. Every order is stable."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import sort as orders
from opweave.operators.declare import Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.declare.reducing import check_kind, sent_to_indices


def _as_rows(x: Array, dim: int) -> Array:
    """`x` with `dim` and its last axis exchanged."""
    return x.swapaxes(dim, -1) if x.ndim else x.reshape(1)


def _taken(rows: Array, indices: Array, dim: int) -> tuple[Array, Array]:
    """The values at `indices` of `_as_rows`, and the indices, both with the axes put back."""
    return orders.at_indices(rows, indices).swapaxes(dim, -1), indices.swapaxes(dim, -1)


@primitive(
    "sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False)"
    " -> (Tensor values, Tensor indices)",
    out="values_stable(values, indices)",
    casts=False,
)
def sort(self: Tensor, stable: bool | None, dim: int, descending: bool) -> tuple[Spec, Spec]:
    wrap_dim(dim, self.ndim)
    check_kind(self._dtype, "buif")
    return Spec.like(self), Spec.like(self, dtypes.int64)


@sort.kernel
def _(out: Any, self: Array, stable: bool | None, dim: int, descending: bool) -> Any:
    rows = _as_rows(self, dim)
    return _taken(rows, orders.order(rows, descending), dim)


sort.derivatives(self=sent_to_indices)
sort.batching(along("dim"))


@composite(
    "sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)",
    out="values(values, indices)",
    casts=False,
)
def sort_by_default(self: Tensor, dim: int, descending: bool) -> Any:
    return aten.sort.stable.call((self, False, dim, descending))


@composite("argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor", out=False)
def argsort(self: Tensor, dim: int, descending: bool) -> Any:
    return aten.sort.stable.call((self, False, dim, descending))[1]


@composite(
    "argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor",
    casts=False,
)
def argsort_stable(self: Tensor, stable: bool, dim: int, descending: bool) -> Any:
    return aten.sort.stable.call((self, stable, dim, descending))[1]


@composite("msort(Tensor self) -> Tensor", casts=False)
def msort(self: Tensor) -> Any:
    return self.sort(0)[0]


@primitive(
    "topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True)"
    " -> (Tensor values, Tensor indices)",
    out="values(values, indices)",
    casts=False,
)
def topk(self: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Spec, Spec]:
    dim = wrap_dim(dim, self.ndim)
    check_kind(self._dtype, "uif")
    length = self._shape[dim] if self.ndim else 1
    if not 0 <= k <= length:
        raise RuntimeError(f"k is out of range: can't select {k} of {length} elements")
    shape = [k if each == dim else size for each, size in enumerate(self._shape)]
    return Spec(shape, self._dtype), Spec(shape, dtypes.int64)


@topk.kernel
def _(out: Any, self: Array, k: int, dim: int, largest: bool, sorted: bool) -> Any:
    rows = _as_rows(self, dim)
    return _taken(rows, orders.leading(rows, k if self.ndim else 1, largest), dim)


topk.derivatives(self=sent_to_indices)
topk.batching(along("dim"))
