"""Approximate singular value decompositions, by random projection."""

from __future__ import annotations

from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor
from opweave.operators.linalg.matrices import check_matrix


@overridable
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`U`, `S` and `V` for about the `q` largest singular values of `A - M`.

    Each of the `niter` rounds of subspace iteration sharpens the estimate.
    """
    check_matrix(A)
    matrix = A if M is None else A - M
    is_wide = matrix._shape[-2] < matrix._shape[-1]
    tall: Any = matrix.mH if is_wide else matrix
    probes = aten.randn((tall._shape[-1], 6 if q is None else q), dtype=tall.dtype, device=A.device)
    basis = aten.linalg_qr(tall @ probes)[0]
    for _ in range(2 if niter is None else niter):
        basis = aten.linalg_qr(tall @ aten.linalg_qr(tall.mH @ basis)[0])[0]
    u, values, v = aten.svd(basis.mH @ tall)
    return (v, values, basis @ u) if is_wide else (basis @ u, values, v)


@overridable
def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """`svd_lowrank` of samples in rows. The columns of `V` are their principal directions."""
    check_matrix(A)
    most = min(A._shape[-2:])
    if not 0 <= (q := min(6, most) if q is None else q) <= most or niter < 0:
        raise ValueError(f"q must be from 0 to {most} and niter not negative, not {q} and {niter}")
    return svd_lowrank(A, q, niter, A.mean(-2, True) if center else None)
