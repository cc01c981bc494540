"""Running sums, products and extremes along a dimension."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import elementwise
from opweave.kernels.reduce import widened
from opweave.kernels.scan import accumulate
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Spec, primitive
from opweave.operators.declare.batching import along
from opweave.operators.declare.reducing import check_kind, sent_to_indices


def accumulated_dtype(element: dtypes.dtype, dtype: dtypes.dtype | None) -> dtypes.dtype:
    """The dtype of a sum or product: integers and bools widen unless `dtype` is given."""
    return dtype or (element if element.kind in "fc" else dtypes.int64)


def converted(x: Array, dtype: dtypes.dtype | None) -> Array:
    """The elements as a `dtype` argument rounds them, before they are accumulated."""
    if dtype is None or np.can_cast(x.dtype, dtype.numpy):
        return x
    return elementwise.converted(x if dtype.kind in "bc" else x.real, dtype.numpy)


def _running(self: Tensor, dim: int, dtype: dtypes.dtype | None) -> Spec:
    wrap_dim(dim, self.ndim)
    return Spec(self._shape, accumulated_dtype(self._dtype, dtype))


def _accumulate(combine: np.ufunc, out: Spec, x: Array, dim: int, dtype: Any = None) -> Any:
    return accumulate(combine, converted(x if x.ndim else x[None], dtype), dim, out.dtype.numpy)


cumsum = primitive(
    "cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    computes_in_out=True,
    inplace=True,
)(_running)
cumsum.kernel(lambda *args: _accumulate(np.add, *args))
cumsum.derivatives(self=lambda grad, dim: grad.flip(dim).cumsum(dim).flip(dim))
cumsum.batching(along("dim"))

cumprod = primitive(
    "cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    computes_in_out=True,
    inplace=True,
)(_running)
cumprod.kernel(lambda *args: _accumulate(np.multiply, *args))


def shifted(x: Tensor, dim: int, distance: int, fill: float) -> Any:
    """`x` moved towards higher indices along `dim`, or lower ones if `distance` is negative."""
    head, tail = aten.slice(x, dim, None, -distance), aten.slice(x, dim, -distance)
    if distance > 0:
        return aten.cat([aten.full_like(tail, fill), head], dim)
    return aten.cat([tail, aten.full_like(head, fill)], dim)


def products_before(x: Tensor, dim: int) -> Any:
    """For each element, the product of those that precede it along `dim`."""
    return shifted(x, dim, 1, 1).cumprod(dim)


def _carried_back(grad: Tensor, factors: Tensor, dim: int) -> Tensor:
    """The solution of `carried[i] = grad[i] + factors[i + 1] * carried[i + 1]` along `dim`.

    It doubles the span of each step and never divides, so zeros are no special case.
    """
    carried, span = grad, 1
    factors = shifted(factors, dim, -1, 0)
    while span < grad._shape[dim]:
        carried = carried + factors * shifted(carried, dim, -span, 0)
        factors = factors * shifted(factors, dim, -span, 0)
        span *= 2
    return carried


@cumprod.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor, dim: int) -> Any:
    if not self.ndim:
        return grad
    # The product of a span can overflow where no running product does.
    wide = dtypes.complex128 if result.is_complex() else dtypes.float64
    carried = _carried_back(grad, conjugate(self.to(wide)), dim)
    return carried * conjugate(shifted(result, dim, 1, 1))


@primitive("logcumsumexp(Tensor self, int dim) -> Tensor")
def logcumsumexp(self: Tensor, dim: int) -> Spec:
    check_kind(self._dtype, "fc", NotImplementedError)
    return _running(self, dim, None)


def _complex_logaddexp(x: Array, y: Array) -> Array:
    is_larger = x.real > y.real
    larger, smaller = np.where(is_larger, x, y), np.where(is_larger, y, x)
    vanishes = (smaller.real == -inf) | ((larger.real == inf) & ~np.isnan(smaller))
    return larger + np.log1p(np.where(vanishes, 0, np.exp(smaller - larger)))


@logcumsumexp.kernel
def _(out: Spec, self: Array, dim: int) -> Array:
    if not out.dtype.is_complex:
        return _accumulate(np.logaddexp, out, self, dim)
    # NumPy has no such scan of complex numbers. Each pass doubles the span of the sums.
    totals, span = np.atleast_1d(self).swapaxes(dim, 0).astype(np.complex128), 1
    while span < len(totals):
        totals[span:] = _complex_logaddexp(totals[:-span], totals[span:])
        span *= 2
    return totals.swapaxes(dim, 0)


@logcumsumexp.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor, dim: int) -> Any:
    if not self.ndim:
        return grad
    decay = (shifted(result, dim, 1, -inf) - result).exp()
    return _carried_back(grad, conjugate(decay), dim) * conjugate((self - result).exp())


def _declare_running_extreme(name: str, choose: np.ufunc) -> None:
    @primitive(
        f"{name}(Tensor self, int dim) -> (Tensor values, Tensor indices)",
        out="out(values, indices)",
        casts=False,
    )
    def extreme(self: Tensor, dim: int) -> tuple[Spec, Spec]:
        check_kind(self._dtype, "buif", NotImplementedError)
        return _running(self, dim, self._dtype), _running(self, dim, dtypes.int64)

    @extreme.kernel
    def _(out: Any, self: Array, dim: int) -> tuple[Array, Array]:
        rows = np.atleast_1d(widened(self)).swapaxes(dim, -1)
        values = choose.accumulate(rows, -1)
        records = np.where((rows == values) | (rows != rows), np.arange(rows.shape[-1]), 0)
        return values.swapaxes(dim, -1), np.maximum.accumulate(records, -1).swapaxes(dim, -1)

    extreme.derivatives(self=sent_to_indices)


_declare_running_extreme("cummax", np.maximum)
_declare_running_extreme("cummin", np.minimum)
cumprod.batching(along("dim"))
