"""Checks and small helpers that the linear algebra operators share."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, geometry, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.resolution import Kernel
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import sym_min
from opweave.core.tensor import Tensor
from opweave.native.locks import using_blas
from opweave.operators.declare import Spec
from opweave.operators.rare_functions import scipy_module

_LAPACK_DTYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)


class LinAlgError(RuntimeError):
    """A matrix's values rule out what was asked: it is singular, say, or not finite."""

    __module__ = "opweave.linalg"


def check_shape(matrix: Tensor, *, square: bool = False) -> None:
    shape = matrix._shape
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        kind = "a square matrix" if square else "a matrix"
        raise RuntimeError(f"expected {kind} or a batch of them, not size {list(shape)}")


def check_matrix(matrix: Tensor, *, square: bool = False) -> None:
    """Refuse what LAPACK can't take."""
    check_shape(matrix, square=square)
    if matrix._dtype not in _LAPACK_DTYPES:
        raise RuntimeError(
            f"expected float32, float64, complex64 or complex128, not {matrix._dtype}"
        )


def check_same_dtype(first: Tensor, second: Tensor) -> None:
    if first._dtype is not second._dtype:
        raise RuntimeError(f"expected one dtype, not {first._dtype} and {second._dtype}")


def solution_shape(matrix: Tensor, sides: Tensor, left: bool = True) -> Shape:
    """Check `matrix @ X = sides`, or `X @ matrix = sides` if not `left`, and give X's shape."""
    check_matrix(matrix, square=True)
    check_shape(sides)
    check_same_dtype(matrix, sides)
    if matrix._shape[-1] != sides._shape[-2 if left else -1]:
        raise RuntimeError(
            f"A of size {list(matrix._shape)} and B of size {list(sides._shape)} don't fit "
            f"the equation {'AX = B' if left else 'XA = B'}"
        )
    return (*geometry.broadcast_shapes(matrix._shape[:-2], sides._shape[:-2]), *sides._shape[-2:])


def holds_vectors(matrix: Shape, sides: Shape) -> bool:
    """Whether right-hand sides are one vector, or one for each matrix."""
    return len(sides) == 1 or sides == matrix[:-1]


def info_spec(matrix: Tensor) -> Spec:
    """For each matrix, zero or the step at which its factorization failed."""
    return Spec(matrix._shape[:-2], dtypes.int32)


def omitted(dtype: dtypes.dtype) -> Spec:
    """A result that was not asked for."""
    return Spec((0,), dtype)


def factorization(kernel: Kernel) -> Kernel:
    """The kernel of a factorization, which leaves out the matrices that have no elements.

    NumPy would visit each, and a batch of them takes no memory, so it may be of any length.
    Their bases are identities, and nothing has failed.
    """

    def trivial(result: Spec, rank: int) -> Array:
        found = np.zeros(result.shape, result.dtype.numpy)
        if found.size and found.ndim == rank:
            np.einsum("...ii->...i", found)[...] = 1
        return found

    def factorize(out: tuple[Spec, ...], matrix: Array, *options: Any) -> Any:
        if not matrix.size:
            return [trivial(each, matrix.ndim) for each in out]
        with using_blas():
            return kernel(out, matrix, *options)

    return factorize


def raise_on_failure(info: Array | np.bool_, problem: str) -> None:
    """Report the first matrix that failed. `problem` has a field for the step."""
    if info.any():
        index = np.flatnonzero(info)[0]
        which = f"matrix {index} of the batch" if info.ndim else "the matrix"
        raise LinAlgError(f"{which} {problem.format(info.ravel()[index])}")


def first_true(flags: Array) -> Any:
    """The position of the first true flag in each row, counted from one; zero if there is none."""
    if not flags.any():
        return np.zeros(flags.shape[:-1], np.int32)
    return np.where(flags.any(-1), flags.argmax(-1) + 1, 0)


def diagonal(matrix: Tensor) -> Any:
    return matrix.diagonal(0, -2, -1)


def identity(like: Tensor, rows: int, columns: int | None = None) -> Any:
    return aten.eye(
        rows, rows if columns is None else columns, dtype=like._dtype, device=like.device
    )


def in_double(tensor: Tensor) -> Tensor:
    return tensor.to(promotion.promote_types(tensor._dtype, dtypes.float64))


def lapack_routine(name: str, matrix: Array) -> Any:
    """SciPy's binding of a LAPACK routine, for the dtype of `matrix`."""
    return scipy_module("linalg").get_lapack_funcs(name, dtype=matrix.dtype)


def check_pivots(packed: Tensor, pivots: Tensor) -> None:
    expected = (*packed._shape[:-2], sym_min(*packed._shape[-2:]))
    if pivots._dtype not in (dtypes.int32, dtypes.int64) or pivots._shape != expected:
        raise RuntimeError(
            f"expected integer pivots of size {list(expected)}, not {pivots._dtype} of size "
            f"{list(pivots._shape)}"
        )
