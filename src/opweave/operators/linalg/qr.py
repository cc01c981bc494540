"""The QR factorization, and products of Householder reflections."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.symbolic import sym_min
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.linalg.matrices import (
    check_matrix,
    check_same_dtype,
    check_shape,
    factorization,
    identity,
    omitted,
)


@primitive(
    'linalg_qr(Tensor A, str mode="reduced") -> (Tensor Q, Tensor R)',
    out="out(Q, R)",
    expose=Expose.NOWHERE,
)
def qr(A: Tensor, mode: str) -> tuple[Spec, Spec]:
    check_matrix(A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    *batch, rows, columns = A._shape
    inner = rows if mode == "complete" else sym_min(rows, columns)
    basis = omitted(A._dtype) if mode == "r" else Spec((*batch, rows, inner), A._dtype)
    return basis, Spec((*batch, inner, columns), A._dtype)


@qr.kernel
@factorization
def _(out: Any, A: Array, mode: Any) -> Any:
    found = np.linalg.qr(A, mode)
    return ((), found) if mode == "r" else found


def _tall_gradient(of_q: Tensor, of_r: Tensor, q: Tensor, r: Tensor) -> Any:
    lower = (r @ of_r.mH - of_q.mH @ q).tril()
    mirrored = lower + lower.mH
    mirrored = mirrored - mirrored * identity(r, r._shape[-1]) / 2
    return aten.linalg_solve_triangular(r.mH, of_q + q @ mirrored, upper=False, left=False)


@qr.derivative("A")
def _(grads: Any, result: Tensor, result1: Tensor, mode: str) -> Any:
    (of_q, of_r), q, r = grads, result, result1
    size, columns = r._shape[-2:]
    if mode == "r" or size > columns:
        raise RuntimeError(f"QR with mode={mode!r} has no gradient here: use mode='reduced'")
    if size == columns:
        return _tall_gradient(of_q, of_r, q, r)
    # The leading square decides Q, and the other columns are only rotated by it.
    of_q = of_q + q @ r[..., size:] @ of_r[..., size:].mH
    square = _tall_gradient(of_q, of_r[..., :size], q, r[..., :size])
    return aten.cat([square, q @ of_r[..., size:]], -1)


qr.batching(along())
composite("qr(Tensor self, bool some=True) -> (Tensor Q, Tensor R)", out="Q(Q, R)")(
    lambda self, some: tuple(aten.linalg_qr(self, "reduced" if some else "complete"))
)


@primitive("geqrf(Tensor self) -> (Tensor a, Tensor tau)", out="a(a, tau)")
def geqrf(self: Tensor) -> tuple[Spec, Spec]:
    check_matrix(self)
    scales = Spec((*self._shape[:-2], sym_min(*self._shape[-2:])), self._dtype)
    return Spec(self._shape, self._dtype), scales


@geqrf.kernel
@factorization
def _(out: Any, self: Array) -> Any:
    transposed, scales = np.linalg.qr(self, "raw")
    return transposed.mT, scales


geqrf.batching(along())


def _check_reflectors(packed: Tensor, scales: Tensor) -> None:
    check_matrix(packed)
    check_same_dtype(packed, scales)
    fits = scales.ndim == packed.ndim - 1 and scales._shape[:-1] == packed._shape[:-2]
    if not fits or scales._shape[-1] > sym_min(*packed._shape[-2:]):
        raise RuntimeError(
            f"tau of size {list(scales._shape)} doesn't fit an input of size {list(packed._shape)}"
        )


def _reflected(packed: Tensor, scales: Tensor, other: Tensor, adjoint: bool) -> Any:
    """`Q @ other`, with all the reflections at once as `Q = I - V T Vᴴ` for a triangle T."""
    count = scales._shape[-1]
    vectors = packed[..., :count].tril(-1) + identity(packed, packed._shape[-2], count)
    overlaps = scales.unsqueeze(-1) * (vectors.mH @ vectors)
    triangle = aten.linalg_solve_triangular(
        overlaps, aten.diag_embed(scales), upper=True, unitriangular=True
    )
    return other - vectors @ ((triangle.mH if adjoint else triangle) @ (vectors.mH @ other))


def _householder_product(packed: Tensor, scales: Tensor) -> Any:
    _check_reflectors(packed, scales)
    rows, columns = packed._shape[-2:]
    if rows < columns:
        raise RuntimeError(f"expected no more columns than rows, not size {list(packed._shape)}")
    return _reflected(packed, scales, identity(packed, rows, columns), False)


composite("orgqr(Tensor self, Tensor input2) -> Tensor")(_householder_product)
composite("linalg_householder_product(Tensor input, Tensor tau) -> Tensor", expose=Expose.NOWHERE)(
    _householder_product
)


@composite(
    "ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False)"
    " -> Tensor"
)
def ormqr(self: Tensor, scales: Tensor, other: Tensor, left: bool, transpose: bool) -> Any:
    _check_reflectors(self, scales)
    check_shape(other)
    check_same_dtype(self, other)
    if (*other._shape[:-2], other._shape[-2 if left else -1]) != self._shape[:-1]:
        raise RuntimeError(
            f"reflectors of size {list(self._shape)} can't multiply size {list(other._shape)} "
            f"from the {'left' if left else 'right'}"
        )
    if left:
        return _reflected(self, scales, other, transpose)
    return _reflected(self, scales, other.mH, not transpose).mH.resolve_conj().contiguous()
