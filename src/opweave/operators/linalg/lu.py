"""The LU factorization with row swaps. NumPy does not offer it, so SciPy computes it."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import add_method
from opweave.core.geometry import Shape, check_shape
from opweave.core.storage import Array
from opweave.core.symbolic import sym_min
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.linalg.matrices import (
    check_matrix,
    check_pivots,
    factorization,
    info_spec,
    lapack_routine,
    omitted,
    raise_on_failure,
    solution_shape,
)


def _solve_lower(packed: Tensor, sides: Tensor, adjoint: bool, left: bool = True) -> Any:
    return aten.linalg_solve_triangular(
        packed.mH if adjoint else packed, sides, upper=adjoint, left=left, unitriangular=True
    )


def _solve_upper(packed: Tensor, sides: Tensor, adjoint: bool, left: bool = True) -> Any:
    return aten.linalg_solve_triangular(
        packed.mH if adjoint else packed, sides, upper=not adjoint, left=left
    )


@primitive(
    "linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False)"
    " -> (Tensor LU, Tensor pivots, Tensor info)",
    out="out(LU, pivots, info)",
    expose=Expose.NOWHERE,
)
def lu_factor_ex(A: Tensor, pivot: bool, check_errors: bool) -> tuple[Spec, Spec, Spec]:
    check_matrix(A)
    if not pivot:
        raise NotImplementedError("LU without pivoting (pivot=False) is not supported")
    pivots = Spec((*A._shape[:-2], sym_min(*A._shape[-2:])), dtypes.int32)
    return Spec(A._shape, A._dtype), pivots, info_spec(A)


@lu_factor_ex.kernel
@factorization
def _(out: tuple[Spec, ...], A: Array, pivot: bool, check_errors: bool) -> Any:
    packed, pivots, info = (np.zeros(each.shape, each.dtype.numpy) for each in out)
    factorize = lapack_routine("getrf", A)
    for index in np.ndindex(info.shape):
        packed[index], pivots[index], info[index] = factorize(A[index])
    if check_errors:
        raise_on_failure(info, "is singular: pivot {} is zero")
    return packed, pivots + 1, info


@lu_factor_ex.derivative("A")
def _(grad: Tensor, result: Tensor, result1: Tensor) -> Any:
    _, lower, upper = aten.lu_unpack(result, result1, True, False)
    (rows, columns), size = result._shape[-2:], result1._shape[-1]
    square = result[..., :size, :size]
    of_lower = of_upper = grad[..., :size, :size]
    # What lies beyond the leading square is the solution of a system with one of its triangles.
    if columns > rows:
        beyond = _solve_lower(square, grad[..., size:], True)
        of_lower = of_lower - beyond @ upper[..., size:].mH
    elif rows > columns:
        beyond = _solve_upper(square, grad[..., size:, :], True, left=False)
        of_upper = of_upper - lower[..., size:, :].mH @ beyond
    inner = (lower[..., :size, :].mH @ of_lower).tril(-1) + (of_upper @ upper[..., :size].mH).triu()
    found = _solve_upper(square, _solve_lower(square, inner, True), True, left=False)
    if rows != columns:
        found = aten.cat([found, beyond], -1 if columns > rows else -2)
    places = aten._pivoted_rows(result1, rows).unsqueeze(-1).expand(found._shape)
    return found.new_zeros(found._shape).scatter(-2, places, found)


lu_factor_ex.batching(along())


@composite(
    "linalg_lu_factor(Tensor A, *, bool pivot=True) -> (Tensor LU, Tensor pivots)",
    out="out(LU, pivots)",
    expose=Expose.NOWHERE,
)
def lu_factor(A: Tensor, pivot: bool) -> Any:
    return aten.linalg_lu_factor_ex(A, pivot=pivot, check_errors=True)[:2]


@primitive(
    "lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True)"
    " -> (Tensor P, Tensor L, Tensor U)",
    out="out(P, L, U)",
)
def lu_unpack(packed: Tensor, pivots: Tensor, data: bool, swaps: bool) -> tuple[Spec, ...]:
    check_matrix(packed)
    if swaps:
        check_pivots(packed, pivots)
    *batch, rows, columns = packed._shape
    size, dtype = sym_min(rows, columns), packed._dtype
    shapes = ((swaps, rows, rows), (data, rows, size), (data, size, columns))
    return tuple(
        Spec((*batch, *shape), dtype) if wanted else omitted(dtype) for wanted, *shape in shapes
    )


@primitive("_pivoted_rows(Tensor pivots, SymInt rows) -> Tensor", expose=Expose.NOWHERE, out=False)
def pivoted_rows(pivots: Tensor, rows: int) -> Spec:
    """The order of the rows after each in turn is swapped with the one that its pivot names."""
    if pivots._dtype is not dtypes.int32 or not pivots.ndim or pivots._shape[-1] > rows:
        raise RuntimeError(f"expected at most {rows} pivots of torch.int32")
    check_shape(shape := (*pivots._shape[:-1], rows))
    return Spec(shape, dtypes.int64)


def _row_order(pivots: Array, rows: int) -> Array:
    if not ((pivots >= 1) & (pivots <= rows)).all():
        raise RuntimeError(f"pivots must be from 1 to {rows}, not {pivots.min()} to {pivots.max()}")
    order = np.broadcast_to(np.arange(rows), (*pivots.shape[:-1], rows)).copy()
    batch = np.indices(pivots.shape[:-1], sparse=True)
    for row in range(pivots.shape[-1]):
        other = (*batch, pivots[..., row] - 1)
        order[..., row], order[other] = order[other], order[..., row].copy()
    return order


pivoted_rows.kernel(lambda out, pivots, rows: _row_order(pivots, rows))
pivoted_rows.batching(along())


@lu_unpack.kernel
def _(out: tuple[Spec, ...], packed: Array, pivots: Array, data: bool, swaps: bool) -> Any:
    rows, size = packed.shape[-2], min(packed.shape[-2:])
    permutation = (
        np.arange(rows)[:, None] == _row_order(pivots, rows)[..., None, :] if swaps else ()
    )
    if not data:
        return permutation, (), ()
    lower = np.tril(packed[..., :size], -1) + np.eye(rows, size, dtype=packed.dtype)
    return permutation, lower, np.triu(packed[..., :size, :])


@lu_unpack.derivative("LU_data")
def _(grads: Any, LU_data_shape: Shape, unpack_data: bool) -> Any:
    if not unpack_data:
        return grads[1].new_zeros(LU_data_shape)
    (rows, columns), size = LU_data_shape[-2:], grads[1]._shape[-1]
    lower = aten.constant_pad_nd(grads[1].tril(-1), (0, columns - size))
    return lower + aten.constant_pad_nd(grads[2].triu(), (0, 0, 0, rows - size))


lu_unpack.batching(along())


@composite(
    "linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)",
    out="out(P, L, U)",
    expose=Expose.NOWHERE,
)
def unpacked_lu(A: Tensor, pivot: bool) -> Any:
    swaps, lower, upper = aten.lu_unpack(*aten.linalg_lu_factor_ex(A, pivot=pivot)[:2])
    return swaps.detach(), lower, upper


@composite(
    "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False)"
    " -> Tensor",
    expose=Expose.NOWHERE,
)
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, left: bool, adjoint: bool) -> Any:
    solution_shape(LU, B, left)
    swaps = aten.lu_unpack(LU.detach(), pivots, False)[0]
    swaps = swaps if adjoint else swaps.mT

    def swapped(sides: Tensor) -> Any:
        return swaps @ sides if left else sides @ swaps

    if left != adjoint:
        return _solve_upper(LU, _solve_lower(LU, swapped(B), adjoint, left), adjoint, left)
    return swapped(_solve_lower(LU, _solve_upper(LU, B, adjoint, left), adjoint, left))


composite("lu_solve(Tensor self, Tensor LU_data, Tensor LU_pivots) -> Tensor")(
    lambda self, packed, pivots: aten.linalg_lu_solve(packed, pivots, self)
)


@overridable
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False, out: Any = None) -> Any:
    """The packed LU factors and their pivots; with `get_infos`, the first zero pivot too."""
    count = 3 if get_infos else 2
    if out is None:
        return aten.linalg_lu_factor_ex(A, pivot=pivot)[:count]
    if not isinstance(out, tuple | list) or len(out) != count:
        raise TypeError(f"lu(): out must be a tuple of {count} tensors")
    info = out[2] if get_infos else out[1].new_empty(0)
    aten.linalg_lu_factor_ex(A, pivot=pivot, LU=out[0], pivots=out[1], info=info)
    return out


add_method("lu", lu)
