"""Eigenvalues and singular values, with their vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.interpreters import may_need_grad
from opweave.core.dispatch.namespaces import aten
from opweave.core.state import is_grad_enabled
from opweave.core.storage import Array
from opweave.core.symbolic import sym_min
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.linalg.matrices import (
    LinAlgError,
    check_matrix,
    diagonal,
    factorization,
    omitted,
    raise_on_failure,
)
from opweave.operators.linalg.systems import solve

_PHASE_TOLERANCE = 1e-2


def _iterated(decompose: Callable[..., Any], matrix: Array, **options: Any) -> Any:
    """Run one of LAPACK's iterations, which may never end on a value that is not finite."""
    raise_on_failure(~np.isfinite(matrix).all((-2, -1)), "has infinite or NaN elements")
    try:
        return decompose(matrix, **options)
    except np.linalg.LinAlgError as error:
        raise LinAlgError("the algorithm failed to converge") from error


def _gradient_needs_vectors(matrix: Tensor) -> bool:
    return is_grad_enabled() and may_need_grad(matrix)


def _quotient(numerator: Tensor, denominator: Tensor) -> Any:
    """Zero over zero is zero: equal values do no harm if the loss ignores their vectors."""
    return numerator / aten.where((numerator == 0) & (denominator == 0), 1, denominator)


def _mixing(of_values: Tensor, couplings: Tensor, values: Tensor) -> Any:
    """`of_values` on the diagonal, and elsewhere the couplings over the gaps between values."""
    index = aten.arange(values._shape[-1], device=values.device)
    couplings = aten.where(index.unsqueeze(-1) == index, 0, couplings)
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    return _quotient(couplings, gaps) + aten.diag_embed(of_values)


def _check_ignores_phase(projected: Tensor) -> None:
    if projected._dtype.is_complex:
        noise = _PHASE_TOLERANCE * (1 + projected.detach().abs().mean(-2))
        aten._assert_async(
            ~(aten.imag(diagonal(projected.detach())).abs() > noise).any(),
            "complex eigenvectors and singular vectors have an arbitrary phase, and the loss "
            "depends on it, so it has no gradient",
        )


@primitive(
    '_linalg_eigh(Tensor A, str UPLO="L", bool compute_v=True)'
    " -> (Tensor eigenvalues, Tensor eigenvectors)",
    out="eigenvalues(eigenvalues, eigenvectors)",
)
def eigh(A: Tensor, UPLO: str, compute_v: bool) -> tuple[Spec, Spec]:
    check_matrix(A, square=True)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    vectors = Spec(A._shape, A._dtype) if compute_v else omitted(A._dtype)
    return Spec(A._shape[:-1], A._dtype.to_real()), vectors


@eigh.kernel
@factorization
def _(out: Any, A: Array, UPLO: str, compute_v: bool) -> Any:
    triangle = np.tril(A) if UPLO.upper() == "L" else np.triu(A)
    if compute_v:
        return _iterated(np.linalg.eigh, triangle, UPLO=UPLO)
    return _iterated(np.linalg.eigvalsh, triangle, UPLO=UPLO), ()


@eigh.derivative("A")
def _(grads: Any, result: Tensor, result1: Tensor, compute_v: bool) -> Any:
    if not compute_v:
        raise RuntimeError("the gradient of eigenvalues needs compute_v=True")
    _check_ignores_phase(projected := result1.mH @ grads[1])
    return result1 @ _mixing(grads[0], (projected - projected.mH) / 2, result) @ result1.mH


eigh.batching(along())
composite(
    'linalg_eigh(Tensor self, str UPLO="L") -> (Tensor eigenvalues, Tensor eigenvectors)',
    out="eigvals(eigvals, eigvecs)",
    expose=Expose.NOWHERE,
)(lambda self, UPLO: tuple(aten._linalg_eigh(self, UPLO)))
composite('linalg_eigvalsh(Tensor self, str UPLO="L") -> Tensor', expose=Expose.NOWHERE)(
    lambda self, UPLO: aten._linalg_eigh(self, UPLO, _gradient_needs_vectors(self))[0]
)


@primitive(
    "linalg_eig(Tensor self) -> (Tensor eigenvalues, Tensor eigenvectors)",
    out="out(eigenvalues, eigenvectors)",
    expose=Expose.NOWHERE,
)
def eig(self: Tensor) -> tuple[Spec, Spec]:
    check_matrix(self, square=True)
    dtype = self._dtype.to_complex()
    return Spec(self._shape[:-1], dtype), Spec(self._shape, dtype)


@eig.kernel
@factorization
def _(out: Any, self: Array) -> Any:
    return _iterated(np.linalg.eig, self)


@eig.derivative("self")
def _(grads: Any, result: Tensor, result1: Tensor, self_dtype: dtypes.dtype) -> Any:
    adjoint = result1.mH
    _check_ignores_phase(projected := adjoint @ grads[1])
    # The vectors keep unit length, so a push along one of them does nothing.
    couplings = projected - adjoint @ result1 * aten.real(diagonal(projected)).unsqueeze(-2)
    found = solve(adjoint, _mixing(grads[0], couplings, conjugate(result)) @ adjoint)
    return found if self_dtype.is_complex else aten.real(found)


eig.batching(along())
composite("linalg_eigvals(Tensor self) -> Tensor", expose=Expose.NOWHERE)(
    lambda self: aten.linalg_eig(self)[0]
)


@primitive(
    "_linalg_svd(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? driver=None)"
    " -> (Tensor U, Tensor S, Tensor Vh)",
    out="U(U, S, Vh)",
)
def svd(A: Tensor, full: bool, compute_uv: bool, driver: str | None) -> tuple[Spec, Spec, Spec]:
    check_matrix(A)
    if driver is not None:
        raise RuntimeError(f"driver={driver!r} is for CUDA: on the CPU, pass None")
    *batch, rows, columns = A._shape
    size, dtype = sym_min(rows, columns), A._dtype
    values = Spec((*batch, size), dtype.to_real())
    if not compute_uv:
        return omitted(dtype), values, omitted(dtype)
    left = Spec((*batch, rows, rows if full else size), dtype)
    return left, values, Spec((*batch, columns if full else size, columns), dtype)


@svd.kernel
@factorization
def _(out: Any, A: Array, full: bool, compute_uv: bool, driver: None) -> Any:
    found = _iterated(np.linalg.svd, A, full_matrices=full, compute_uv=compute_uv)
    return found if compute_uv else ((), found, ())


@svd.derivative("A")
def _(grads: Any, result: Tensor, result1: Tensor, result2: Tensor, compute_uv: bool) -> Any:
    if not compute_uv:
        raise RuntimeError("the gradient of singular values needs compute_uv=True")
    # Vectors beyond the last singular value are arbitrary, and pass on no gradient.
    values, of_values, size = result1, grads[1], result1._shape[-1]
    u, of_u = result[..., :size], grads[0][..., :size]
    vh, of_vh = result2[..., :size, :], grads[2][..., :size, :]
    by_column, by_row = values.unsqueeze(-2), values.unsqueeze(-1)
    left, right = u.mH @ of_u, vh @ of_vh.mH
    _check_ignores_phase(left + right)
    left_turn, right_turn = left - left.mH, right - right.mH
    if u._dtype.is_complex:
        of_values = of_values + _quotient(diagonal(left_turn), 2 * values)
    # Dividing by sums and then by gaps, not by gaps of squares, keeps clear of overflow.
    couplings = _quotient(left_turn * by_column + by_row * right_turn, by_column + by_row)
    inner = _mixing(of_values, couplings, values)
    if u._shape[-2] > size:
        return (u @ inner + _quotient(of_u - u @ left, by_column)) @ vh
    if vh._shape[-1] > size:
        return u @ (inner @ vh + _quotient(of_vh - right.mH @ vh, by_row))
    return u @ inner @ vh


svd.batching(along())
composite(
    "linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None)"
    " -> (Tensor U, Tensor S, Tensor Vh)",
    out="U(U, S, Vh)",
    expose=Expose.NOWHERE,
)(lambda A, full, driver: tuple(aten._linalg_svd(A, full, driver=driver)))
composite("linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor", expose=Expose.NOWHERE)(
    lambda A, driver: aten._linalg_svd(A, False, _gradient_needs_vectors(A), driver=driver)[1]
)


@composite(
    "svd(Tensor self, bool some=True, bool compute_uv=True) -> (Tensor U, Tensor S, Tensor V)",
    out="U(U, S, V)",
)
def svd_with_v(self: Tensor, some: bool, compute_uv: bool) -> Any:
    if compute_uv:
        u, values, vh = aten._linalg_svd(self, not some)
        return u, values, vh.mH
    values = aten.linalg_svdvals(self)
    u, v = (self.new_zeros((*self._shape[:-2], size, size)) for size in self._shape[-2:])
    return u, values, v
