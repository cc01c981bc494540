"""Sums, products and counts of the elements along some dimensions."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels import reduce
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, composite, reduction
from opweave.operators.declare.batching import along
from opweave.operators.declare.reducing import (
    Dims,
    check_kind,
    reduced_count,
    reduced_dims,
    with_kept_dims,
)
from opweave.operators.scans import accumulated_dtype, converted, products_before

REDUCES = (Tag.reduction,)

sum_ = reduction(
    "sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None)"
    " -> Tensor",
    computes_in_out=True,
    out="IntList_out",
)(accumulated_dtype)


@sum_.kernel
def _total(x: Array, dims: Shape, result: dtypes.dtype, dtype: dtypes.dtype | None) -> Any:
    return reduce.total(converted(x, dtype), dims, dtypes.accumulator(result).numpy)


@sum_.derivative("self")
def _spread(grad: Tensor, self_shape: Shape, dim: Dims) -> Tensor:
    return with_kept_dims(grad, self_shape, dim).expand(self_shape)


@composite(
    "sum(Tensor self, *, ScalarType? dtype=None) -> Tensor", computes_in_out=True, tags=REDUCES
)
def sum_all(self: Tensor, dtype: dtypes.dtype | None) -> Any:
    return aten.sum.dim_IntList.call((self, None, False, dtype))


@composite("sum_to_size(Tensor self, SymInt[] size) -> Tensor", expose=Expose.METHOD, out=False)
def sum_to_size(self: Tensor, size: Shape) -> Tensor:
    added = self.ndim - len(size)
    pairs = list(zip(self._shape[added:], size, strict=False))
    if added < 0 or not all(known(want == 1) or have == want or want == 1 for have, want in pairs):
        raise RuntimeError(f"size {list(self._shape)} can't be summed to size {list(size)}")
    dims = [
        i for i, (have, want) in enumerate(pairs, added) if not known(have == want) and want == 1
    ]
    if dims:
        return self.sum([*dims, *range(added)], keepdim=True).view(size)
    return self.sum(list(range(added))) if added else self


@reduction(
    "mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    computes_in_out=True,
    out="out",
)
def mean(element: dtypes.dtype, dtype: dtypes.dtype | None) -> dtypes.dtype:
    check_kind(dtype or element, "fc")
    return dtype or element


@mean.kernel
def _(x: Array, dims: Shape, result: dtypes.dtype, dtype: dtypes.dtype | None) -> Any:
    totals = _total(x, dims, result, dtype and dtypes.accumulator(dtype))
    # Some sizes are summed in double precision. A sum must overflow at those as at all others.
    totals = totals.astype(dtypes.accumulator(result).numpy, copy=False)
    return totals / (x.size // (totals.size or 1))


@mean.decomposition
def _(self: Tensor, dim: Dims, keepdim: bool, dtype: dtypes.dtype | None) -> Tensor:
    result = dtype or self._dtype
    totals = self.sum(dim, keepdim, dtype=dtypes.accumulator(result))
    return (totals / reduced_count(self._shape, dim)).to(result)


@mean.derivative("self")
def _(grad: Tensor, self_shape: Shape, dim: Dims) -> Tensor:
    return _spread(grad / reduced_count(self_shape, dim), self_shape, dim)


@composite(
    "mean(Tensor self, *, ScalarType? dtype=None) -> Tensor",
    computes_in_out=True,
    out="dtype_out",
    tags=REDUCES,
)
def mean_all(self: Tensor, dtype: dtypes.dtype | None) -> Any:
    return aten.mean.dim.call((self, None, False, dtype))


@composite(
    "nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)"
    " -> Tensor",
    computes_in_out=True,
    tags=REDUCES,
)
def nansum(self: Tensor, dim: Dims, keepdim: bool, dtype: dtypes.dtype | None) -> Tensor:
    check_kind(self._dtype, "buif")
    numbers = aten.where(self != self, 0, self) if self.is_floating_point() else self
    return numbers.sum(dim, keepdim, dtype=dtype)


@composite(
    "nanmean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)"
    " -> Tensor"
)
def nanmean(self: Tensor, dim: Dims, keepdim: bool, dtype: dtypes.dtype | None) -> Tensor:
    check_kind(self._dtype, "f")
    check_kind(result := dtype or self._dtype, "fc")
    totals = self.nansum(dim, keepdim, dtype=dtypes.accumulator(result))
    return (totals / (self == self).sum(dim, keepdim)).to(result)


prod = reduction(
    "prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
    computes_in_out=True,
    out="int_out",
)(accumulated_dtype)


@prod.kernel
def _(x: Array, dims: Shape, result: dtypes.dtype, dtype: dtypes.dtype | None) -> Any:
    return np.multiply.reduce(converted(x, dtype), dims, dtypes.accumulator(result).numpy)


@prod.derivative("self")
def _(grad: Tensor, self: Tensor, dim: int) -> Tensor:
    if not self.ndim:
        return grad
    # The product of the other elements, without the division that a zero would spoil.
    others = products_before(self, dim) * products_before(self.flip(dim), dim).flip(dim)
    return with_kept_dims(grad, self._shape, dim) * conjugate(others)


@composite(
    "prod(Tensor self, *, ScalarType? dtype=None) -> Tensor", computes_in_out=True, tags=REDUCES
)
def prod_all(self: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    return self.reshape(-1).prod(0, dtype=dtype)


def _truth_dtype(element: dtypes.dtype) -> dtypes.dtype:
    return element if element is dtypes.uint8 else dtypes.bool


def _declare_quantifier(name: str, combine: np.ufunc) -> None:
    along = reduction(f"{name}.dim(Tensor self, int dim, bool keepdim=False) -> Tensor", out="out")(
        _truth_dtype
    )
    along.kernel(lambda x, dims, result: combine.reduce(x.astype(bool, copy=False), dims))
    along.derivatives()

    @composite(f"{name}(Tensor self) -> Tensor", out="all_out", tags=REDUCES)
    def whole(self: Tensor) -> Any:
        return getattr(aten, name).dim.call(
            (self if self.ndim == 1 else self.reshape(-1), 0, False)
        )

    @composite(
        f"{name}.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor", tags=REDUCES
    )
    def several(self: Tensor, dim: Shape | None, keepdim: bool) -> Tensor:
        # Unlike in other reductions, an empty list names no dimension.
        if dim == () or not self.ndim:
            reduced_dims(dim, self.ndim)
            return (self != 0).to(_truth_dtype(self._dtype))
        for each in reversed(reduced_dims(dim, self.ndim)):
            self = getattr(aten, name).dim(self, each, keepdim)
        return self


_declare_quantifier("all", np.logical_and)
_declare_quantifier("any", np.logical_or)


@composite(
    "count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor",
    "count_nonzero(Tensor self, int? dim=None) -> Tensor",
    tags=REDUCES,
)
def count_nonzero(self: Tensor, dim: Dims) -> Tensor:
    return (self if self._dtype is dtypes.bool else self != 0).sum(dim)


@composite("logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor", tags=REDUCES)
def logsumexp(self: Tensor, dim: Shape, keepdim: bool) -> Tensor:
    result = self._dtype if self._dtype.kind in "fc" else dtypes.get_default_dtype()
    x = self.to(dtypes.accumulator(result))
    if known(x.numel() == 0):
        return x.sum(dim, keepdim).log().to(result)
    peak = (aten.real(x) if x.is_complex() else x).amax(dim, True)
    peak = aten.where(peak.abs() == inf, 0, peak)
    logarithm = (x - peak).exp().sum(dim, keepdim).log()
    return (logarithm + peak.view(logarithm._shape)).to(result)


@logsumexp.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor, dim: Shape) -> Tensor:
    shares = (self - with_kept_dims(result, self._shape, dim)).exp()
    return with_kept_dims(grad, self._shape, dim) * conjugate(shares)


logsumexp.batching(along("dim"))
