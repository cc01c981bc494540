"""The LDL factorization of symmetric and Hermitian matrices, by SciPy. It has no gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.native.locks import using_blas
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import Batch, along
from opweave.operators.linalg.matrices import (
    check_matrix,
    check_pivots,
    factorization,
    info_spec,
    lapack_routine,
    raise_on_failure,
    solution_shape,
)


def _routine(suffix: str, matrix: Array, hermitian: bool) -> Any:
    return lapack_routine(
        ("he" if hermitian and matrix.dtype.kind == "c" else "sy") + suffix, matrix
    )


@primitive(
    "linalg_ldl_factor_ex(Tensor self, *, bool hermitian=False, bool check_errors=False)"
    " -> (Tensor LD, Tensor pivots, Tensor info)",
    out="out(LD, pivots, info)",
    expose=Expose.NOWHERE,
)
def ldl_factor_ex(self: Tensor, hermitian: bool, check_errors: bool) -> tuple[Spec, Spec, Spec]:
    check_matrix(self, square=True)
    return Spec(self._shape, self._dtype), Spec(self._shape[:-1], dtypes.int32), info_spec(self)


@ldl_factor_ex.kernel
@factorization
def _(out: tuple[Spec, ...], self: Array, hermitian: bool, check_errors: bool) -> Any:
    packed, pivots, info = (np.zeros(each.shape, each.dtype.numpy) for each in out)
    factorize = _routine("trf", self, hermitian)
    for index in np.ndindex(info.shape):
        packed[index], pivots[index], info[index] = factorize(self[index], lower=True)
    if check_errors:
        raise_on_failure(info, "is singular: pivot {} is zero")
    return np.tril(packed), pivots, info


ldl_factor_ex.batching(along())


@composite(
    "linalg_ldl_factor(Tensor self, *, bool hermitian=False) -> (Tensor LD, Tensor pivots)",
    out="out(LD, pivots)",
    expose=Expose.NOWHERE,
)
def ldl_factor(self: Tensor, hermitian: bool) -> Any:
    return aten.linalg_ldl_factor_ex(self, hermitian=hermitian, check_errors=True)[:2]


@primitive(
    "linalg_ldl_solve(Tensor LD, Tensor pivots, Tensor B, *, bool hermitian=False) -> Tensor",
    expose=Expose.NOWHERE,
)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, hermitian: bool) -> Spec:
    shape = solution_shape(LD, B)
    check_pivots(LD, pivots)
    return Spec(shape, LD._dtype)


@ldl_solve.kernel
@using_blas()
def _(out: Spec, LD: Array, pivots: Array, B: Array, hermitian: bool) -> Array:
    size, batch = LD.shape[-1], out.shape[:-2]
    # LAPACK trusts the pivots. Negative ones mark 2 by 2 blocks, so they stand in pairs.
    is_open = np.cumsum(pivots < 0, -1) % 2 == 1
    is_bad = (pivots == 0) | (pivots < -size) | (pivots > size) | (is_open & (pivots > 0))
    if is_bad.any() or is_open[..., -1:].any():
        raise RuntimeError(f"pivots must be from 1 to {size}, or pairs from -{size} to -1")
    LD, pivots = np.broadcast_to(LD, (*batch, size, size)), np.broadcast_to(pivots, (*batch, size))
    B, found = np.broadcast_to(B, out.shape), out.allocate()
    solve = _routine("trs", LD, hermitian)
    for index in np.ndindex(batch) if found.size else ():
        found[index] = solve(LD[index], pivots[index].astype(np.int32), B[index], lower=True)[0]
    return found


@ldl_solve.batching
def _(batch: Batch, LD: Tensor, pivots: Tensor, B: Tensor, hermitian: bool) -> Any:
    if batch.rank(LD) != batch.rank(B):
        return NotImplemented
    return along()(batch, LD, pivots, B, hermitian)
