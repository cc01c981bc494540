"""Vector norms, and the distances that they define."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import reduce
from opweave.operators.declare import Expose, composite, reduction
from opweave.operators.declare.reducing import Dims, check_kind, shared_among_ties, with_kept_dims
from opweave.operators.reductions import REDUCES


@reduction(
    "linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *,"
    " ScalarType? dtype=None) -> Tensor",
    expose=Expose.NOWHERE,
)
def vector_norm(element: dtypes.dtype, order: Any, dtype: dtypes.dtype | None) -> dtypes.dtype:
    check_kind(element, "fc")
    if isinstance(order, complex):
        raise RuntimeError(f"the order of a norm must be a real number, not {order}")
    if dtype is not None:
        check_kind(dtype, element.kind)
        if promotion.promote_types(element, dtype) is not dtype:
            raise RuntimeError(f"dtype {dtype} is narrower than the input's {element}")
    return (dtype or element).to_real()


@vector_norm.kernel
def _(x: Array, dims: Shape, result: dtypes.dtype, order: float, dtype: dtypes.dtype | None) -> Any:
    compute = dtypes.accumulator(result).numpy
    if dtype is not None and dtype.is_complex:
        x = x.astype(dtype.numpy, copy=False)
    if order == 2:
        return np.sqrt(reduce.squares(x, dims, compute))
    if (order < 0 or order == inf) and any(x.shape[each] == 0 for each in dims):
        raise RuntimeError(f"the {order} norm of no elements is undefined: size {list(x.shape)}")
    sizes = np.abs(x if x.dtype.kind == "c" else x.astype(compute, copy=False))
    if abs(order) == inf:
        return reduce.extreme(np.asarray(sizes), dims, order > 0)
    if order in (0, 1):
        return reduce.total(np.asarray(sizes if order else sizes != 0), dims, compute)
    return reduce.total(np.asarray(sizes**order), dims, compute) ** (1 / order)


@vector_norm.decomposition
def _(self: Tensor, order: float, dim: Dims, keepdim: bool, dtype: dtypes.dtype | None) -> Tensor:
    sizes = self.to(dtypes.accumulator(dtype or self._dtype)).abs()
    if abs(order) == inf:
        found = (aten.amax if order > 0 else aten.amin)(sizes, dim or (), keepdim)
    elif order == 0:
        found = (sizes != 0).sum(dim, keepdim)
    else:
        found = (sizes**order).sum(dim, keepdim) ** (1 / order)
    return found.to((dtype or self._dtype).to_real())


@vector_norm.derivative("self")
def _(grad: Tensor, self: Tensor, result: Tensor, ord: float, dim: Dims) -> Any:
    grad, result = (with_kept_dims(each, self._shape, dim) for each in (grad, result))
    if ord == 0:
        return aten.zeros_like(self)
    if ord == 1:
        return grad * self.sgn()
    if ord == 2:
        return grad * (self / aten.where(result == 0, inf, result))
    sizes = self.abs()
    if abs(ord) == inf:
        peak = (aten.amax if ord > 0 else aten.amin)(sizes, dim or (), True)
        return self.sgn() * shared_among_ties(grad, sizes, peak, dim)
    # Where there is no derivative, zero is a subgradient.
    flat = (sizes == 0) | (result == 0)
    ratios = aten.where(flat, 1, sizes) / aten.where(flat, 1, result)
    return aten.where(flat, 0, grad * self.sgn() * ratios ** (ord - 1))


def _norm(self: Tensor, p: Any, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return aten.linalg_vector_norm.default.call((self, 2 if p is None else p, dim, keepdim, dtype))


composite(
    "norm.Scalar(Tensor self, Scalar p=2) -> Tensor",
    "norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor",
    "norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *,"
    " ScalarType dtype) -> Tensor",
    out=(True, "out", "dtype_out"),
    expose=Expose.NOWHERE,
    tags=REDUCES,
)(_norm)
composite(
    "norm.ScalarOpt_dtype(Tensor self, Scalar? p, *, ScalarType dtype) -> Tensor",
    expose=Expose.NOWHERE,
    tags=REDUCES,
)(lambda self, p, dtype: _norm(self, p, dtype=dtype))


def _named_norm(x: Tensor, p: Any, dim: Any, keepdim: bool, dtype: Any, out: Tensor | None) -> Any:
    if p == "nuc":
        dims = tuple(range(x.ndim)) if dim is None else (dim,) if isinstance(dim, int) else dim
        target = {} if out is None else {"out": out}
        return aten.linalg_matrix_norm(x, p, dims, keepdim, dtype=dtype, **target)
    if isinstance(p, str):
        if p != "fro":
            raise RuntimeError(f"p must be a number, 'fro' or 'nuc', not {p!r}")
        if isinstance(dim, list | tuple) and len(dim) > 2:
            raise RuntimeError(f"the Frobenius norm is over one or two dimensions, not {list(dim)}")
    order = 2 if p is None or isinstance(p, str) else p
    if out is None:
        return aten.linalg_vector_norm(x, order, dim, keepdim, dtype=dtype)
    return aten.linalg_vector_norm(x, order, dim, keepdim, dtype=dtype, out=out)


@overridable
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: dtypes.dtype | None = None,
) -> Any:
    """The `p`-norm of the elements along `dim`, or of all of them, taken as one vector."""
    return _named_norm(input, p, dim, keepdim, dtype, out)


class _Methods:
    """Methods whose signatures differ from those of the functions that share their names."""

    @tensor_method
    @overridable
    def norm(
        self: Any,
        p: float | str | None = "fro",
        dim: Any = None,
        keepdim: bool = False,
        dtype: dtypes.dtype | None = None,
    ) -> Any:
        """The `p`-norm of the elements along `dim`, or of all of them, taken as one vector."""
        return _named_norm(self, p, dim, keepdim, dtype, None)


@composite("dist(Tensor self, Tensor other, Scalar p=2) -> Tensor")
def dist(self: Tensor, other: Tensor, p: float) -> Any:
    return _norm(self - other, p)


@composite("renorm(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor", inplace=True)
def renorm(self: Tensor, p: float, dim: int, maxnorm: float) -> Any:
    if isinstance(p, complex) or isinstance(maxnorm, complex) or not (p > 0 and maxnorm >= 0):
        raise RuntimeError(f"p must be positive and maxnorm not negative, not {p} and {maxnorm}")
    if self.ndim < 2:
        raise RuntimeError(f"expected at least 2 dimensions, not size {list(self._shape)}")
    dim = geometry.wrap_dim(dim, self.ndim)
    others = tuple([each for each in range(self.ndim) if each != dim])
    norms = _norm(self, p, others, True, dtypes.accumulator(self._dtype))
    return (self * aten.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)).to(self._dtype)
