"""Matrix norms and condition numbers."""

from __future__ import annotations

from math import inf
from typing import Any

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite
from opweave.operators.linalg.matrices import check_matrix, check_shape

_ORDERS = ("fro", "nuc", 1, -1, 2, -2, inf, -inf)
_OPTIONS = "bool keepdim=False, *, ScalarType? dtype=None"


def _check_order(order: Any) -> None:
    if isinstance(order, complex) or order not in _ORDERS:
        raise RuntimeError(f"the order of a matrix norm must be one of {_ORDERS}, not {order!r}")


@composite(
    f"linalg_matrix_norm(Tensor self, Scalar ord, int[] dim=[-2, -1], {_OPTIONS}) -> Tensor",
    f'linalg_matrix_norm.str_ord(Tensor self, str ord="fro", int[] dim=[-2, -1], {_OPTIONS})'
    " -> Tensor",
    expose=Expose.NOWHERE,
)
def matrix_norm(
    self: Tensor, order: Any, dim: Shape, keepdim: bool, dtype: dtypes.dtype | None
) -> Any:
    check_shape(self)
    _check_order(order)
    if len(dim) != 2:
        raise RuntimeError(f"a matrix norm is over two dimensions, not {list(dim)}")
    dims = geometry.wrap_dims(dim, self.ndim)
    if order == "fro":
        return aten.linalg_vector_norm(self, 2, dims, keepdim, dtype=dtype)
    matrices = self.movedim(dims, (-2, -1))
    if order in ("nuc", 2, -2):
        # The norm of no elements checks `dtype` as the other orders do.
        aten.linalg_vector_norm(self.new_empty((0,)), dtype=dtype)
        sizes = aten.linalg_svdvals(matrices.to(dtype or self._dtype))
    else:
        sizes = aten.linalg_vector_norm(matrices, 1, -2 if abs(order) == 1 else -1, dtype=dtype)
    if order == "nuc" or (order > 0 and sizes._shape[-1] == 0):
        found = sizes.sum(-1)
    else:
        found = sizes.amax(-1) if order > 0 else sizes.amin(-1)
    if keepdim:
        return found.reshape([1 if i in dims else size for i, size in enumerate(self._shape)])
    return found


@composite(
    f"linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, {_OPTIONS}) -> Tensor",
    f"linalg_norm.ord_str(Tensor self, str ord, int[1]? dim=None, {_OPTIONS}) -> Tensor",
    expose=Expose.NOWHERE,
)
def norm(
    self: Tensor, order: Any, dim: Shape | None, keepdim: bool, dtype: dtypes.dtype | None
) -> Any:
    dims = tuple(range(self.ndim)) if dim is None else dim
    if len(dims) not in (1, 2) and not (order is None and dim is None):
        raise RuntimeError(f"a norm is over one or two dimensions, not {list(dims)}")
    if isinstance(order, str) or (order is not None and len(dims) == 2):
        return aten.linalg_matrix_norm(self, order, dims, keepdim, dtype=dtype)
    return aten.linalg_vector_norm(self, 2 if order is None else order, dim, keepdim, dtype=dtype)


composite(
    "nuclear_norm(Tensor self, bool keepdim=False) -> Tensor",
    expose=Expose.FUNCTION,
)(lambda self, keepdim: aten.linalg_norm(self, "nuc", None, keepdim))
composite(
    "nuclear_norm.dim(Tensor self, int[2] dim, bool keepdim=False) -> Tensor",
    expose=Expose.FUNCTION,
)(lambda self, dim, keepdim: aten.linalg_norm(self, "nuc", dim, keepdim))
composite(
    "frobenius_norm.dim(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
    out="out",
    expose=Expose.FUNCTION,
)(lambda self, dim, keepdim: aten.linalg_norm(self, None, dim or None, keepdim))


@composite(
    "linalg_cond(Tensor self, Scalar? p=None) -> Tensor",
    "linalg_cond.p_str(Tensor self, str p) -> Tensor",
    expose=Expose.NOWHERE,
)
def cond(self: Tensor, p: Any) -> Any:
    _check_order(p := 2 if p is None else p)
    check_matrix(self, square=p not in (2, -2))
    if self.numel() == 0:
        return self.new_zeros(self._shape[:-2], dtype=self._dtype.to_real())
    if p in (2, -2, "nuc"):
        values = aten.linalg_svdvals(self)
        if p == "nuc":
            found = values.sum(-1) * values.reciprocal().sum(-1)
            return aten.where(values[..., -1] == 0, inf, found)
        return values[..., 0] / values[..., -1] if p == 2 else values[..., -1] / values[..., 0]
    inverse, info = aten.linalg_inv_ex(self)
    found = aten.linalg_matrix_norm(self, p) * aten.linalg_matrix_norm(inverse, p)
    return aten.where(info != 0, inf, found)
