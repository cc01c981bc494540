"""The Cholesky factorization, and what can be solved with it."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.linalg.matrices import (
    check_matrix,
    diagonal,
    factorization,
    first_true,
    identity,
    info_spec,
    raise_on_failure,
    solution_shape,
)
from opweave.operators.linalg.systems import matrix_gradient


def _by_columns(matrix: Array) -> Array:
    """The lower factor, which has NaN or zero on the diagonal from where it fails."""
    factor = np.tril(matrix)
    for step in range(matrix.shape[-1]):
        done, column = factor[..., step:, :step], factor[..., step:, step]
        column -= np.vecdot(done[..., :1, :], done)
        root = np.sqrt(column[..., :1].real)
        column /= root
        column[..., :1] = root
    return factor


@primitive(
    "linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False)"
    " -> (Tensor L, Tensor info)",
    out="L(L, info)",
    expose=Expose.NOWHERE,
)
def cholesky_ex(self: Tensor, upper: bool, check_errors: bool) -> tuple[Spec, Spec]:
    check_matrix(self, square=True)
    return Spec(self._shape, self._dtype), info_spec(self)


@cholesky_ex.kernel
@factorization
def _(out: Any, self: Array, upper: bool, check_errors: bool) -> Any:
    matrix = self.mT if upper else self
    try:
        factor = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        # NumPy tells neither which matrix failed nor where.
        factor = _by_columns(matrix)
    info = first_true(~(factor.diagonal(0, -2, -1).real > 0))
    if check_errors:
        raise_on_failure(info, "is not positive-definite: see its leading minor of order {}")
    return factor.mT if upper else factor, info


@cholesky_ex.derivative("self")
def _(grad: Tensor, result: Tensor, upper: bool) -> Any:
    grad, factor = (grad.mH, result.mH) if upper else (grad, result)
    inner = (factor.mH @ grad).tril()
    inner = aten.linalg_solve_triangular(factor.mH, (inner + inner.tril(-1).mH) / 2, upper=True)
    return aten.linalg_solve_triangular(factor, inner, upper=False, left=False)


cholesky_ex.batching(along())


def _cholesky(self: Tensor, upper: bool) -> Any:
    return aten.linalg_cholesky_ex(self, upper=upper, check_errors=True)[0]


composite("cholesky(Tensor self, bool upper=False) -> Tensor")(_cholesky)
composite("linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor", expose=Expose.NOWHERE)(
    _cholesky
)


def _factor_gradient(of_matrix: Tensor, factor: Tensor, upper: bool) -> Any:
    """As in PyTorch, this treats the factor as a full matrix, so it fills both triangles."""
    both = of_matrix + of_matrix.mH
    return factor @ both if upper else both @ factor


@composite("cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor")
def cholesky_solve(self: Tensor, input2: Tensor, upper: bool) -> Any:
    solution_shape(input2, self)
    lower = input2.mH if upper else input2
    halfway = aten.linalg_solve_triangular(lower, self, upper=False)
    return aten.linalg_solve_triangular(lower.mH, halfway, upper=True)


@cholesky_solve.derivative("self", "input2")
def _(grad: Tensor, input2: Tensor, result: Tensor, upper: bool, needs: Any) -> Any:
    of_sides = aten.cholesky_solve(grad, input2, upper)
    if not needs[1]:
        return of_sides, None
    of_matrix = matrix_gradient(of_sides, result, input2._shape)
    return of_sides, _factor_gradient(of_matrix, input2, upper)


@composite("cholesky_inverse(Tensor self, bool upper=False) -> Tensor")
def cholesky_inverse(self: Tensor, upper: bool) -> Any:
    check_matrix(self, square=True)
    aten._assert_async((diagonal(self) != 0).all(), "the factor has a zero on its diagonal")
    return aten.cholesky_solve(identity(self, self._shape[-1]), self, upper)


cholesky_inverse.derivatives(
    self=lambda grad, self, result, upper: _factor_gradient(-result @ grad @ result, self, upper)
)
