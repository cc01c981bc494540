"""Running sums and products along a dimension."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Spec, primitive

_RUNNING_TYPES = {"f": np.float64, "c": np.complex128}


def accumulated_dtype(element: dtypes.dtype, dtype: dtypes.dtype | None) -> dtypes.dtype:
    """The dtype of a sum or product: integers and bools widen unless `dtype` is given."""
    return dtype or (element if element.kind in "fc" else dtypes.int64)


def converted(x: Array, dtype: dtypes.dtype | None) -> Array:
    """The elements as a `dtype` argument rounds them, before they are accumulated."""
    if dtype is None or np.can_cast(x.dtype, dtype.numpy):
        return x
    return (x if dtype.kind in "bc" else x.real).astype(dtype.numpy)


def _running(self: Tensor, dim: int, dtype: dtypes.dtype | None) -> Spec:
    wrap_dim(dim, self.ndim)
    return Spec(self._shape, accumulated_dtype(self._dtype, dtype))


def _accumulate(combine: np.ufunc, out: Spec, x: Array, dim: int, dtype: Any = None) -> Any:
    # Rounding errors pile up along a scan, so floats run in double precision.
    running = _RUNNING_TYPES.get(out.dtype.kind, out.dtype.numpy)
    return combine.accumulate(np.atleast_1d(converted(x, dtype)), dim, running)


cumsum = primitive(
    "cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor", inplace=True
)(_running)
cumsum.kernel(lambda *args: _accumulate(np.add, *args))
cumsum.derivatives(self=lambda grad, dim: grad.flip(dim).cumsum(dim).flip(dim))

cumprod = primitive(
    "cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor", inplace=True
)(_running)
cumprod.kernel(lambda *args: _accumulate(np.multiply, *args))


def _shifted(x: Tensor, dim: int, distance: int, fill: float) -> Any:
    """`x` moved towards higher indices along `dim`, or lower ones if `distance` is negative."""
    head, tail = aten.slice(x, dim, None, -distance), aten.slice(x, dim, -distance)
    if distance > 0:
        return aten.cat([aten.full_like(tail, fill), head], dim)
    return aten.cat([tail, aten.full_like(head, fill)], dim)


def products_before(x: Tensor, dim: int) -> Any:
    """For each element, the product of those that precede it along `dim`."""
    return _shifted(x, dim, 1, 1).cumprod(dim)


@cumprod.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor, dim: int) -> Any:
    if not self.ndim:
        return grad
    # Solves carried[i] = grad[i] + self[i + 1] * carried[i + 1] over spans that double. It never
    # divides, so zeros are no special case in any order of derivative.
    wide = dtypes.complex128 if result.is_complex() else dtypes.float64
    carried, factors, span = grad.to(wide), _shifted(conjugate(self.to(wide)), dim, -1, 0), 1
    while span < self._shape[dim]:
        carried = carried + factors * _shifted(carried, dim, -span, 0)
        factors = factors * _shifted(factors, dim, -span, 0)
        span *= 2
    return carried * conjugate(_shifted(result, dim, 1, 1))
