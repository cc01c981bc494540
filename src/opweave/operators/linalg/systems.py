"""Square systems of equations, general and triangular, and inverses."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from opweave.core import promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, broadcast_shapes
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.native.locks import using_blas
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import Batch, broadcasting
from opweave.operators.linalg.matrices import (
    check_matrix,
    factorization,
    first_true,
    holds_vectors,
    identity,
    info_spec,
    raise_on_failure,
    solution_shape,
)
from opweave.operators.matmul import summed_product

# Up to this size, a general solver wastes less on a triangle than splitting it costs.
_WHOLE_TRIANGLE = 48


def solve(matrix: Tensor, sides: Tensor, left: bool = True) -> Any:
    """Solve without checking for singularity, and never take `sides` for a batch of vectors."""
    if sides.ndim < matrix.ndim:
        sides = sides.expand((*(1,) * (matrix.ndim - sides.ndim), *sides._shape))
    return aten.linalg_solve_ex(matrix, sides, left=left)[0]


def _solve_arrays(matrix: Array, sides: Array) -> Array:
    if not sides.size:  # NumPy would walk their batch, however long, just to check the matrices
        np.linalg.solve(matrix, matrix[..., :1])
        batch = broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
        return np.empty((*batch, *sides.shape[-2:]), sides.dtype)
    if prod(matrix.shape[:-2]) != 1 or sides.ndim == 2:
        return np.linalg.solve(matrix, sides)
    # One matrix serves the whole batch, so it is factorized once.
    columns = np.moveaxis(sides, -2, 0)
    found = np.linalg.solve(matrix.reshape(matrix.shape[-2:]), columns.reshape(len(columns), -1))
    return np.moveaxis(found.reshape(columns.shape), 0, -2)


def _first_zero_pivot(matrix: Array) -> Any:
    """NumPy hides its LU factors, but QR too finds the first column that depends on others."""
    pivots = np.abs(np.linalg.qr(matrix, "raw")[0].diagonal(0, -2, -1))
    noise = np.finfo(matrix.dtype).eps * np.abs(matrix).sum(-2)
    position = first_true(pivots <= noise)
    is_singular = np.linalg.slogdet(matrix).sign == 0
    return np.where(is_singular, np.where(position, position, matrix.shape[-1]), 0)


@primitive(
    "linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)"
    " -> (Tensor result, Tensor info)",
    out="out(result, info)",
    expose=Expose.NOWHERE,
)
def solve_ex(A: Tensor, B: Tensor, left: bool, check_errors: bool) -> tuple[Spec, Spec]:
    if not holds_vectors(A._shape, B._shape):
        return Spec(solution_shape(A, B, left), A._dtype), info_spec(A)
    if not left:
        raise RuntimeError(f"left=False needs matrices, but B of size {list(B._shape)} is vectors")
    column = Spec((*B._shape, 1), B._dtype).abstract()
    return Spec(solution_shape(A, column)[:-1], A._dtype), info_spec(A)


@solve_ex.kernel
@factorization
def _(out: tuple[Spec, Spec], A: Array, B: Array, left: bool, check_errors: bool) -> Any:
    sides = B[..., None] if holds_vectors(A.shape, B.shape) else B
    matrix, sides = (A, sides) if left else (A.mT, sides.mT)
    try:
        found, info = _solve_arrays(matrix, sides), np.zeros(out[1].shape, np.int32)
    except np.linalg.LinAlgError:
        info = _first_zero_pivot(matrix)
        failed = (info != 0)[..., None, None]
        regular = np.where(failed, np.eye(A.shape[-1], dtype=A.dtype), matrix)
        found = np.where(failed, np.nan, _solve_arrays(regular, sides))
    if check_errors:
        raise_on_failure(info, "is singular: pivot {} is zero")
    return found if left else found.mT, info


def matrix_gradient(of_sides: Tensor, solution: Tensor, shape: Shape, left: bool = True) -> Tensor:
    factors = (of_sides, solution.mH) if left else (solution.mH, of_sides)
    return -summed_product(*factors, shape)


@solve_ex.derivative("A", "B")
def _(grad: Tensor, A: Tensor, B_shape: Shape, result: Tensor, left: bool, needs: Any) -> Any:
    if vectors := holds_vectors(A._shape, B_shape):
        grad, result = grad.unsqueeze(-1), result.unsqueeze(-1)
    of_sides = solve(A.mH, grad, left)
    of_matrix = matrix_gradient(of_sides, result, A._shape, left) if needs[0] else None
    return of_matrix, of_sides.squeeze(-1) if vectors else of_sides


@solve_ex.batching
def _(batch: Batch, A: Tensor, B: Tensor, left: bool, check_errors: bool) -> Any:
    vectors = holds_vectors(batch.example[0]._shape, batch.example[1]._shape)
    rank = max(batch.rank(A), batch.rank(B) + vectors)

    def widened(tensor: Tensor, is_mapped: bool) -> Any:
        """With equal ranks, the sides can't be taken for vectors."""
        tensor = tensor if is_mapped else tensor.unsqueeze(0)
        return tensor[(slice(None), *(None,) * (rank + 1 - tensor.ndim))]

    matrix = widened(A, batch.maps(A))
    sides = widened(B.unsqueeze(-1) if vectors else B, batch.maps(B))
    found, info = batch.op.call((matrix, sides, left, check_errors))
    return batch.shaped(found), batch.shaped(info.expand(batch.size, *info._shape[1:]), 1)


@composite("linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor", expose=Expose.NOWHERE)
def checked_solve(A: Tensor, B: Tensor, left: bool) -> Any:
    return aten.linalg_solve_ex(A, B, left=left, check_errors=True)[0]


@composite(
    "linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)",
    out="inverse(inverse, info)",
    expose=Expose.NOWHERE,
)
def inv_ex(A: Tensor, check_errors: bool) -> Any:
    check_matrix(A, square=True)
    sides = identity(A, A._shape[-1]).expand(A._shape)
    return tuple(aten.linalg_solve_ex(A, sides, check_errors=check_errors))


inv_ex.derivatives(A=lambda grad, result: -(result.mH @ grad @ result.mH))


def _inverse(matrix: Tensor) -> Any:
    return aten.linalg_inv_ex(matrix, check_errors=True)[0]


composite("linalg_inv(Tensor A) -> Tensor", expose=Expose.NOWHERE)(_inverse)
composite("inverse(Tensor self) -> Tensor")(_inverse)


@composite("linalg_tensorinv(Tensor self, int ind=2) -> Tensor", expose=Expose.NOWHERE)
def tensorinv(self: Tensor, ind: int) -> Any:
    rows, columns = self._shape[:ind], self._shape[ind:]
    if ind <= 0 or prod(rows) != prod(columns):
        raise RuntimeError(f"ind={ind} does not split size {list(self._shape)} into a square")
    return _inverse(self.reshape(prod(rows), prod(rows))).reshape((*columns, *rows))


@composite(
    "linalg_tensorsolve(Tensor self, Tensor other, int[]? dims=None) -> Tensor",
    expose=Expose.NOWHERE,
)
def tensorsolve(self: Tensor, other: Tensor, dims: Shape | None) -> Any:
    if dims:
        self = self.movedim(dims, tuple(range(-len(dims), 0)))
    unknowns, count = self._shape[other.ndim :], other.numel()
    if prod(unknowns) != count or prod(self._shape[: other.ndim]) != count:
        raise RuntimeError(
            f"sizes {list(self._shape)} and {list(other._shape)} don't make a square system"
        )
    return aten.linalg_solve(self.reshape(count, count), other.reshape(count)).reshape(unknowns)


def _back_substitute(matrix: Array, sides: Array) -> None:
    """Overwrite `sides` with the solution for an upper triangle."""
    size = matrix.shape[-1]
    if size == 1:
        sides /= matrix
    elif size <= _WHOLE_TRIANGLE and np.isfinite(matrix).all() and matrix.diagonal(0, -2, -1).all():
        # With zeros below the diagonal, LU has nothing to swap or to eliminate.
        sides[...] = _solve_arrays(matrix, sides)
    else:
        top, bottom = slice(size // 2), slice(size // 2, None)
        _back_substitute(matrix[..., bottom, bottom], sides[..., bottom, :])
        sides[..., top, :] -= matrix[..., top, bottom] @ sides[..., bottom, :]
        _back_substitute(matrix[..., top, top], sides[..., top, :])


@primitive(
    "linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True,"
    " bool unitriangular=False) -> Tensor",
    expose=Expose.NOWHERE,
)
def solve_triangular(self: Tensor, B: Tensor, upper: bool, left: bool, unit: bool) -> Spec:
    if promotion.can_cast(B._dtype, self._dtype):
        B = Spec(B._shape, self._dtype).abstract()
    return Spec(solution_shape(self, B, left), self._dtype)


@solve_triangular.kernel
@using_blas()
def _(out: Spec, self: Array, B: Array, upper: bool, left: bool, unit: bool) -> Array:
    matrix, sides = self, np.broadcast_to(B, out.shape)
    if not left:
        matrix, sides = matrix.mT, sides.mT
    # A lower triangle is an upper one, with the equations and the unknowns in reverse.
    order = slice(None, None, 1 if upper == left else -1)
    matrix, found = np.triu(matrix[..., order, order]), sides[..., order, :].astype(self.dtype, "C")
    if unit:
        np.einsum("...ii->...i", matrix)[...] = 1
    if found.size:
        _back_substitute(matrix, found)
    return found[..., order, :] if left else found[..., order, :].mT


@solve_triangular.derivative("self", "B")
def _(
    grad: Tensor,
    self: Tensor,
    result: Tensor,
    upper: bool,
    left: bool,
    unitriangular: bool,
    needs: Any,
) -> Any:
    of_sides = aten.linalg_solve_triangular(
        self.mH, grad, upper=not upper, left=left, unitriangular=unitriangular
    )
    if not needs[0]:
        return None, of_sides
    whole, skipped = matrix_gradient(of_sides, result, self._shape, left), int(unitriangular)
    return whole.triu(skipped) if upper else whole.tril(-skipped), of_sides


solve_triangular.batching(broadcasting)


@composite(
    "triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False,"
    " bool unitriangular=False) -> (Tensor solution, Tensor cloned_coefficient)",
    out="X(X, M)",
)
def triangular_solve(self: Tensor, A: Tensor, upper: bool, transpose: bool, unit: bool) -> Any:
    solution_shape(A, self)
    found = aten.linalg_solve_triangular(
        A.mT if transpose else A, self, upper=upper != transpose, unitriangular=unit
    )
    return found, A.expand((*found._shape[:-2], *A._shape[-2:])).clone()
