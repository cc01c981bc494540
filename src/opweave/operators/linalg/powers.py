"""Powers and the exponential of a matrix."""

from __future__ import annotations

from math import comb, perm
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.native.locks import using_blas
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.declare.reducing import check_kind
from opweave.operators.linalg.matrices import check_shape, identity

# The Padé approximant of this degree has double precision for norms up to two.
_PADE_DEGREE = 9


def _power(self: Tensor, n: int) -> Any:
    check_shape(self, square=True)
    if n == 0:
        # Selecting keeps the result in the graph, with a gradient of zero.
        never = aten.zeros((), dtype=dtypes.bool, device=self.device)
        return aten.where(never, self, identity(self, self._shape[-1]))
    if n == 1:
        return self.clone()
    found = base = aten.linalg_inv(self) if n < 0 else self
    for digit in f"{abs(n):b}"[1:]:
        found = found @ found @ base if digit == "1" else found @ found
    return found


composite("matrix_power(Tensor self, int n) -> Tensor")(_power)
composite("linalg_matrix_power(Tensor self, int n) -> Tensor", expose=Expose.NOWHERE)(_power)


@primitive("linalg_matrix_exp(Tensor self) -> Tensor", expose=Expose.NOWHERE)
def matrix_exp(self: Tensor) -> Spec:
    check_shape(self, square=True)
    check_kind(self._dtype, "fc")
    return Spec(self._shape, self._dtype)


def _pade(matrix: Array) -> Array:
    square, power = matrix @ matrix, np.eye(matrix.shape[-1])
    weights = [comb(_PADE_DEGREE, k) / perm(2 * _PADE_DEGREE, k) for k in range(_PADE_DEGREE + 1)]
    even, odd = weights[0] * power, weights[1] * power
    for degree in range(2, _PADE_DEGREE, 2):
        power = square if degree == 2 else power @ square
        even, odd = even + weights[degree] * power, odd + weights[degree + 1] * power
    odd = matrix @ odd
    return np.linalg.solve(even - odd, even + odd)


@matrix_exp.kernel
@using_blas()
def _(out: Spec, self: Array) -> Any:
    matrix = self.astype(np.complex128 if out.dtype.is_complex else np.float64)
    if matrix.shape[-1] <= 1:
        return np.exp(matrix)
    norms = np.abs(matrix).sum(-2, keepdims=True).max(-1, keepdims=True)
    is_finite = np.isfinite(norms)
    # Halve each matrix until the approximant holds, and square the result as often.
    halvings = np.maximum(np.frexp(np.where(is_finite, norms, 0))[1] - 1, 0)
    found = _pade(np.where(is_finite, matrix, 0) * 0.5**halvings)
    for step in range(halvings.max(initial=0)):
        found = np.where(halvings > step, found @ found, found)
    return np.where(is_finite, found, np.nan)


@matrix_exp.derivative("self")
def _(grad: Tensor, self: Tensor) -> Any:
    # The exponential of [[A, E], [0, A]] has the derivative along E in its corner. That is linear
    # in E, which is scaled down so that it adds no halvings.
    size, adjoint = self._shape[-1], self.mH
    scale = grad.detach().abs().sum((-2, -1), True).clamp(min=1)
    top, bottom = aten.cat([adjoint, grad / scale], -1), aten.constant_pad_nd(adjoint, (size, 0))
    return aten.linalg_matrix_exp(aten.cat([top, bottom], -2))[..., :size, size:] * scale


matrix_exp.batching(along())
composite("matrix_exp(Tensor self) -> Tensor", out=False)(lambda self: aten.linalg_matrix_exp(self))
