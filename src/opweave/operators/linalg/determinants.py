"""Determinants."""

from __future__ import annotations

from math import nan
from typing import Any

import numpy as np

from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.native.locks import using_blas
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.linalg.matrices import check_matrix, in_double

# What makes a singular matrix regular: a share of each row's size, and a floor for rows of zeros.
_NUDGE, _LEAST_NUDGE = 1e-12, 1e-100


def _times_inverse_adjoint(factors: Tensor, matrix: Tensor) -> Any:
    return factors[..., None, None] * aten.linalg_inv_ex(matrix)[0].mH


@primitive(
    "linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)",
    out="out(sign, logabsdet)",
    expose=Expose.NOWHERE,
)
def slogdet(A: Tensor) -> tuple[Spec, Spec]:
    check_matrix(A, square=True)
    return Spec(A._shape[:-2], A._dtype), Spec(A._shape[:-2], A._dtype.to_real())


@slogdet.kernel
@using_blas()
def _(out: Any, A: Array) -> Any:
    return np.linalg.slogdet(A)


@slogdet.derivative("A")
def _(grads: Any, A: Tensor, result: Tensor) -> Any:
    of_sign, of_log = grads
    if A._dtype.is_complex:
        of_log = aten.complex(of_log, aten.imag(of_sign * conjugate(result)))
    return _times_inverse_adjoint(of_log, A)


slogdet.batching(along())
composite("slogdet(Tensor self) -> (Tensor sign, Tensor logabsdet)", out="out(sign, logabsdet)")(
    lambda self: tuple(aten.linalg_slogdet(self))
)


@composite("logdet(Tensor self) -> Tensor", out=False)
def logdet(self: Tensor) -> Any:
    sign, size = aten.linalg_slogdet(self)
    return sign.log() + size if self._dtype.is_complex else aten.where(sign < 0, nan, size)


@composite("linalg_det(Tensor A) -> Tensor", expose=Expose.NOWHERE)
def det(A: Tensor) -> Any:
    check_matrix(A, square=True)
    sign, size = aten.linalg_slogdet(in_double(A))
    return (sign * size.exp()).to(A._dtype)


@det.derivative("A")
def _(grad: Tensor, A: Tensor, result: Tensor) -> Any:
    # The adjugate is det times inverse, however ill-conditioned the matrix, if it has an inverse.
    matrix = in_double(A)
    nudges = (matrix.detach().abs().sum(-1) * _NUDGE).clamp(min=_LEAST_NUDGE)
    matrix = matrix + aten.diag_embed(aten.where((result == 0).unsqueeze(-1), nudges, 0))
    return _times_inverse_adjoint(grad * conjugate(aten.linalg_det(matrix)), matrix)


composite("det(Tensor self) -> Tensor", out=False)(lambda self: aten.linalg_det(self))
