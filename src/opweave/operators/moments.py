"""Variances and standard deviations."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import sym_max
from opweave.core.tensor import Tensor
from opweave.kernels import reduce
from opweave.operators.declare import Expose, composite, reduction
from opweave.operators.declare.reducing import Dims, check_kind, reduced_count, with_kept_dims
from opweave.operators.reductions import REDUCES

_CORRECTED = "(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)"


def _spread_dtype(element: dtypes.dtype, correction: Any) -> dtypes.dtype:
    check_kind(element, "fc")
    if isinstance(correction, complex):
        raise RuntimeError(f"correction must be a real number, not {correction}")
    return element.to_real()


def _freedom(count: int, correction: float | None) -> Any:
    return sym_max(count - (1 if correction is None else correction), 0)


var = reduction(f"var.correction{_CORRECTED} -> Tensor")(_spread_dtype)
std = reduction(f"std.correction{_CORRECTED} -> Tensor")(_spread_dtype)


@var.kernel
def _variance(x: Array, dims: Shape, result: dtypes.dtype, correction: float | None) -> Any:
    # In single precision, the rounding of a large mean would swamp a small spread.
    wide = dtypes.complex128 if x.dtype.kind == "c" else dtypes.float64
    totals = reduce.total(x, dims, wide.numpy)
    count = x.size // (totals.size or 1)
    if not (freedom := _freedom(count, correction)) and totals.size:
        warnings.warn(
            f"degrees of freedom is <= 0 for a variance of {count} elements", stacklevel=2
        )
    return reduce.squares(x, dims, dtypes.float64.numpy, totals / count) / freedom


std.kernel(lambda *args: np.sqrt(_variance(*args)))


@var.decomposition
def _(self: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    x = self.to(dtypes.accumulator(self._dtype))
    deviations = x - x.mean(dim, True)
    sizes = deviations.abs() if x.is_complex() else deviations
    freedom = _freedom(reduced_count(x._shape, dim), correction)
    return ((sizes * sizes).sum(dim, keepdim) / freedom).to(self._dtype.to_real())


@std.decomposition
def _(self: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    x = self.to(dtypes.accumulator(self._dtype))
    return x.var(dim, correction=correction, keepdim=keepdim).sqrt().to(self._dtype.to_real())


@var.derivative("self")
def _variance_gradient(grad: Tensor, self: Tensor, dim: Dims, correction: float | None) -> Tensor:
    freedom = _freedom(reduced_count(self._shape, dim), correction)
    return with_kept_dims(grad, self._shape, dim) / (freedom / 2) * (self - self.mean(dim, True))


@std.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor, dim: Dims, correction: float | None) -> Tensor:
    return _variance_gradient(
        grad / aten.where(result == 0, np.inf, 2 * result), self, dim, correction
    )


def _declare_unbiased(name: str, returns: str, out: bool | str, expose: Expose) -> None:
    """The older overloads, which take `unbiased` in place of a correction."""

    def along(self: Tensor, dim: Dims, unbiased: bool, keepdim: bool) -> Any:
        return getattr(aten, name).correction.call((self, dim, int(unbiased), keepdim))

    bodies: dict[str, Callable[..., Any]] = {
        "(Tensor self, bool unbiased=True)": lambda x, unbiased: along(x, None, unbiased, False),
        ".dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)": along,
    }
    for (signature, body), outs in zip(bodies.items(), (False, out), strict=True):
        composite(f"{name}{signature} -> {returns}", out=outs, expose=expose, tags=REDUCES)(body)


def _declare_with_mean(name: str) -> None:
    @composite(
        f"{name}_mean.correction{_CORRECTED} -> (Tensor, Tensor)",
        expose=Expose.FUNCTION,
        tags=REDUCES,
    )
    def with_mean(self: Tensor, dim: Dims, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
        spread = getattr(aten, name).correction.call((self, dim, correction, keepdim))
        return spread, self.mean(dim, keepdim)


for _name in ("var", "std"):
    _declare_with_mean(_name)
    _declare_unbiased(_name, "Tensor", "out", Expose.BOTH)
    _declare_unbiased(f"{_name}_mean", "(Tensor, Tensor)", False, Expose.FUNCTION)
