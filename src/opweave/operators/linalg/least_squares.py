"""Rank, the pseudoinverse and least squares: what follows from ignoring small singular values."""

from __future__ import annotations

from math import inf
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import sym_max
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.operators.declare import Expose, composite
from opweave.operators.declare.reducing import check_kind
from opweave.operators.linalg.matrices import (
    check_matrix,
    check_same_dtype,
    holds_vectors,
    in_double,
)

Tolerance = Tensor | float | None
_TOLERANCES = "*, {0}? atol=None, {0}? rtol=None, bool hermitian=False"
_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


def _as_tensor(tolerance: Tolerance, matrix: Tensor) -> Any:
    if tolerance is None or isinstance(tolerance, Tensor):
        return tolerance
    return aten.scalar_tensor(tolerance, dtype=dtypes.float64, device=matrix.device)


def _rounding_error(matrix: Tensor) -> Any:
    return finfo(matrix._dtype.to_real()).eps * sym_max(*matrix._shape[-2:])


def _significant(matrix: Tensor, sizes: Tensor, atol: Tolerance, rtol: Tolerance) -> Any:
    """Which of a matrix's singular values exceed both tolerances."""
    absolute = _as_tensor(0.0 if atol is None else atol, matrix)
    check_kind(absolute._dtype, "buif")
    if rtol is None:
        rtol = (absolute <= 0).to(dtypes.float64) * _rounding_error(matrix)
    relative = _as_tensor(rtol, matrix)
    check_kind(relative._dtype, "buif")
    largest = sizes if sizes._shape[-1] == 0 else sizes.amax(-1, True)
    return sizes > aten.maximum(absolute.unsqueeze(-1), relative.unsqueeze(-1) * largest)


def _rank(matrix: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> Any:
    matrix = matrix.detach()
    sizes = aten.linalg_eigvalsh(matrix).abs() if hermitian else aten.linalg_svdvals(matrix)
    return _significant(matrix, sizes, atol, rtol).sum(-1)


composite(
    f"linalg_matrix_rank.atol_rtol_tensor(Tensor input, {_TOLERANCES.format('Tensor')}) -> Tensor",
    f"linalg_matrix_rank.atol_rtol_float(Tensor self, {_TOLERANCES.format('float')}) -> Tensor",
    expose=Expose.NOWHERE,
)(_rank)
composite(
    "linalg_matrix_rank.tol_tensor(Tensor input, Tensor tol, bool hermitian=False) -> Tensor",
    "linalg_matrix_rank(Tensor self, float tol, bool hermitian=False) -> Tensor",
    out=("out_tol_tensor", True),
    expose=Expose.NOWHERE,
)(lambda self, tol, hermitian: _rank(self, tol, 0.0, hermitian))


@composite(
    f"linalg_pinv.atol_rtol_tensor(Tensor self, {_TOLERANCES.format('Tensor')}) -> Tensor",
    expose=Expose.NOWHERE,
)
def pinv(self: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Any:
    if hermitian:
        values, u = aten._linalg_eigh(self)
        v = u
    else:
        u, values, v = aten.svd(self)
    divisors = aten.where(_significant(self, values.abs(), atol, rtol), values, inf)
    return (v * divisors.reciprocal().unsqueeze(-2)) @ u.mH


@pinv.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor) -> Any:
    # This holds at any constant rank, and is finite where singular values repeat.
    is_wide = self._shape[-2] < self._shape[-1]
    matrix, inverse, grad = (each.mH if is_wide else each for each in (self, result, grad))
    # For a tall matrix, no product below is larger than the matrix.
    outside = grad.mH @ (inverse @ inverse.mH)
    outside = outside - matrix @ (inverse @ outside)
    null = inverse @ grad.mH
    null = null - null @ (inverse @ matrix)
    found = outside + inverse.mH @ (null - grad @ inverse.mH)
    return found.mH if is_wide else found


def _pinv(self: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> Any:
    tolerances = (_as_tensor(atol, self), _as_tensor(rtol, self))
    return aten.linalg_pinv.atol_rtol_tensor.call((self, *tolerances, hermitian))


composite(
    f"linalg_pinv.atol_rtol_float(Tensor self, {_TOLERANCES.format('float')}) -> Tensor",
    expose=Expose.NOWHERE,
)(_pinv)
composite(
    "linalg_pinv.rcond_tensor(Tensor self, Tensor rcond, bool hermitian=False) -> Tensor",
    "linalg_pinv(Tensor self, float rcond, bool hermitian=False) -> Tensor",
    out=("out_rcond_tensor", True),
    expose=Expose.NOWHERE,
)(lambda self, rcond, hermitian: _pinv(self, None, rcond, hermitian))
composite("pinverse(Tensor self, float rcond=1e-15) -> Tensor", out=False)(
    lambda self, rcond: _pinv(self, None, rcond, False)
)


@composite(
    "linalg_lstsq(Tensor self, Tensor b, float? rcond=None, *, str? driver=None)"
    " -> (Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)",
    out="out(solution, residuals, rank, singular_values)",
    expose=Expose.NOWHERE,
)
def lstsq(self: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> Any:
    """Every driver solves by SVD. They differ in which of the other results they give."""
    check_matrix(self)
    check_same_dtype(self, b)
    if (driver := "gelsy" if driver is None else driver.lower()) not in _DRIVERS:
        raise RuntimeError(f"driver must be one of {_DRIVERS}, not {driver!r}")
    (rows, columns), real = self._shape[-2:], self._dtype.to_real()
    vectors = b.ndim == self.ndim - 1 and holds_vectors(self._shape, b._shape)
    sides = in_double(b.unsqueeze(-1) if vectors else b)
    if sides.ndim != self.ndim or sides._shape[-2] != rows:
        raise RuntimeError(f"A of size {list(self._shape)} doesn't fit B of size {list(b._shape)}")
    matrix = in_double(self)
    if driver == "gels":  # which takes the rank to be full
        rcond = _rounding_error(matrix)
    elif rcond is None or rcond < 0:
        rcond = _rounding_error(self) if rcond is None else finfo(real).eps
    solution = _pinv(matrix, None, rcond, False) @ sides
    residuals, values = (self.new_empty((0,), dtype=real) for _ in range(2))
    rank = self.new_empty((0,), dtype=dtypes.int64)
    if driver != "gels":
        sizes = aten.linalg_svdvals(matrix.detach())
        rank = _significant(matrix, sizes, None, rcond).sum(-1)
        values = values if driver == "gelsy" else sizes.to(real)
    if rows > columns and driver != "gelsy" and (driver == "gels" or (rank == columns).all()):
        residuals = (matrix @ solution - sides).abs().square().sum(-2).to(real)
    return (solution.squeeze(-1) if vectors else solution).to(self._dtype), residuals, rank, values
