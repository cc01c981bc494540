"""Variances, standard deviations and covariances."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.promotion import promote_types
from opweave.core.storage import Array
from opweave.core.symbolic import sym_max
from opweave.core.tensor import Tensor
from opweave.kernels import reduce
from opweave.operators.arithmetic import conjugate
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


def _checked_weights(name: str, weights: Tensor, kinds: str, observations: int) -> Tensor:
    check_kind(weights._dtype, kinds)
    if weights.ndim > 1 or weights.numel() != observations:
        raise RuntimeError(
            f"{name} must have one weight for each of {observations} observations, not size "
            f"{list(weights._shape)}"
        )
    aten._assert_async((weights >= 0).all(), f"{name} must not be negative")
    return weights


@composite(
    "cov(Tensor self, *, int correction=1, Tensor? fweights=None, Tensor? aweights=None) -> Tensor",
    out=False,
)
def cov(self: Tensor, correction: int, fweights: Tensor | None, aweights: Tensor | None) -> Tensor:
    check_kind(self._dtype, "uifc")
    if self.ndim > 2:
        raise RuntimeError(f"expected at most 2 dimensions, not size {list(self._shape)}")
    common = self._dtype if aweights is None else promote_types(self._dtype, aweights._dtype)
    result = common if common.kind in "fc" else dtypes.get_default_dtype()
    x = (self if self.ndim == 2 else self.reshape(1, self.numel())).to(dtypes.accumulator(result))
    count = x._shape[1]
    weights = x.new_ones(count, dtype=x._dtype.to_real())
    for name, given, kinds in (("fweights", fweights, "ui"), ("aweights", aweights, "f")):
        if given is not None:
            weights = weights * _checked_weights(name, given, kinds, count).to(weights._dtype)
    total = weights.sum()
    if fweights is not None or aweights is not None:
        aten._assert_async(total != 0, "the weights must not sum to zero")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    deviations = x - (x * weights).sum(1, True) / total
    products = deviations @ conjugate(deviations * weights).t()
    return (products / (total - lost).clamp(min=0)).squeeze().to(result)


@composite("corrcoef(Tensor self) -> Tensor", out=False)
def corrcoef(self: Tensor) -> Any:
    covariance = self.cov()
    if not covariance.ndim:
        return covariance / covariance
    spread = aten.real(covariance.diagonal()).sqrt()
    ratios = covariance / spread.unsqueeze(1) / spread
    if ratios.is_complex():
        return aten.complex(aten.real(ratios).clamp(-1, 1), aten.imag(ratios).clamp(-1, 1))
    return ratios.clamp(-1, 1)
