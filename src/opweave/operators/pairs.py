"""The distances between all pairs of points."""

from __future__ import annotations

from math import inf, prod
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels import distances as kernels
from opweave.kernels.reduce import NATIVE_FROM
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import broadcasting
from opweave.operators.declare.reducing import check_kind
from opweave.operators.softmax import check_matches, widened

# By the number that the `cdist` operator takes.
_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
_WITHOUT_PRODUCTS = 2
_DIFFERENCES_AT_ONCE = 1 << 22


def _check_points(x1: Tensor, x2: Tensor, p: float) -> None:
    if x1.ndim < 2 or x2.ndim < 2 or x1._shape[-1] != x2._shape[-1]:
        raise RuntimeError(
            "expected matrices with the same number of columns, not sizes "
            f"{list(x1._shape)} and {list(x2._shape)}"
        )
    check_kind(x1._dtype, "f")
    if x1._dtype is not x2._dtype:
        raise RuntimeError(f"x1 and x2 must have one dtype, not {x1._dtype} and {x2._dtype}")
    if not p >= 0:
        raise RuntimeError(f"p must not be negative, but is {p}")


@primitive(
    "_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor",
    expose=Expose.NOWHERE,
)
def _cdist_forward(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Spec:
    _check_points(x1, x2, p)
    if x1._dtype.itemsize < 4:
        raise NotImplementedError(f"not implemented for {x1._dtype}")
    if compute_mode not in (None, 0, 1, 2):
        raise RuntimeError(f"compute_mode must be 0, 1 or 2, not {compute_mode}")
    batch = geometry.broadcast_shapes(x1._shape[:-2], x2._shape[:-2])
    geometry.check_shape(shape := (*batch, x1._shape[-2], x2._shape[-2]))
    return Spec(shape, x1._dtype)


def _are_few(distances: geometry.Shape, columns: int) -> bool:
    """Whether all the differences are few enough to hold, which needs no compiled code."""
    return known(prod(distances) * columns < NATIVE_FROM)


@_cdist_forward.reference
@_cdist_forward.kernel
def _(out: Spec, x1: Array, x2: Array, p: float, compute_mode: int | None) -> Any:
    if _are_few(out.shape, x1.shape[-1]):
        return NotImplemented
    return kernels.distances(x1, x2, out.shape, p, p == 2 and compute_mode != _WITHOUT_PRODUCTS)


def _euclidean_by_products(x1: Tensor, x2: Tensor) -> Tensor:
    """In double precision, the cancellation costs only digits that float32 points never had."""
    first, second = x1.double(), x2.double()
    lengths = (first * first).sum(-1, True) + (second * second).sum(-1).unsqueeze(-2)
    squared = aten.where(lengths == inf, inf, lengths.sub(first @ second.mT, alpha=2))
    return squared.clamp_min(0).sqrt().to(x1._dtype)


@_cdist_forward.decomposition
def _(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    shape, columns = _cdist_forward.rule(x1, x2, p, compute_mode).shape, x1._shape[-1]
    may_multiply = p == 2 and compute_mode != _WITHOUT_PRODUCTS and x1._dtype is dtypes.float32
    if may_multiply and not _are_few(shape, columns):
        return _euclidean_by_products(x1, x2)
    row_size, parts = prod(shape[:-2]) * shape[-1] * columns, (x1,)
    if type(total := shape[-2] * row_size) is int and total > _DIFFERENCES_AT_ONCE:
        parts = aten.split(x1, _DIFFERENCES_AT_ONCE // row_size or 1, -2)
    order = 2 if known(columns == 0) else p
    found = [
        aten.linalg_vector_norm(part.unsqueeze(-2) - x2.unsqueeze(-3), order, (-1,))
        for part in parts
    ]
    return aten.cat(found, -2) if len(found) > 1 else found[0]


_cdist_forward.derivatives(
    x1=lambda grad, x1, x2, p, result: aten._cdist_backward(grad, x1, x2, p, result),
    x2=lambda grad, x1, x2, p, result: aten._cdist_backward(grad.mT, x2, x1, p, result.mT),
)
_cdist_forward.batching(broadcasting)


@primitive(
    "_cdist_backward(Tensor grad, Tensor x1, Tensor x2, float p, Tensor cdist) -> Tensor",
    expose=Expose.NOWHERE,
)
def _cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Spec:
    distances = _cdist_forward.rule(x1, x2, p, None)
    check_matches("grad", grad, distances.shape, distances.dtype)
    check_matches("cdist", cdist, distances.shape, distances.dtype)
    return Spec(x1._shape, x1._dtype)


@_cdist_backward.reference
@_cdist_backward.kernel
def _(out: Spec, grad: Array, x1: Array, x2: Array, p: float, cdist: Array) -> Any:
    if _are_few(grad.shape, x1.shape[-1]):
        return NotImplemented
    return kernels.gradient(grad, x1, x2, p, cdist)


@_cdist_backward.decomposition
def _(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    # Where there is no derivative, zero is a subgradient.
    distances = aten.where(cdist == 0, inf if p == 2 else 1, cdist)
    if p == 2 and not _are_few(grad._shape, x1._shape[-1]):
        weights = (grad / distances).double()
        found = weights.sum(-1, True) * x1 - weights @ x2.double()
        return found.sum_to_size(x1._shape).to(x1._dtype)
    gaps, distances = x1.unsqueeze(-2) - x2.unsqueeze(-3), distances.unsqueeze(-1)
    if p == 2:
        slopes = gaps / distances
    elif p == inf:
        slopes = gaps.sign() * (gaps.abs() == distances)
    elif p in (0, 1):
        slopes = gaps.sign() * p
    else:
        slopes = gaps.sign() * (aten.where(gaps == 0, distances, gaps.abs()) / distances) ** (p - 1)
    return (grad.unsqueeze(-1) * slopes).sum(-2).sum_to_size(x1._shape)


@composite(
    "cdist(Tensor x1, Tensor x2, float p=2., int? compute_mode=None) -> Tensor",
    expose=Expose.NOWHERE,
    out=False,
)
def pairwise_distances(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    _check_points(x1, x2, p)
    return aten._cdist_forward(widened(x1), widened(x2), p, compute_mode).to(x1._dtype)


@overridable
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _COMPUTE_MODES[0]) -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`."""
    if compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"compute_mode must be one of {_COMPUTE_MODES}, not {compute_mode!r}")
    return aten.cdist(x1, x2, p, _COMPUTE_MODES.index(compute_mode) or None)


@primitive("_pdist_forward(Tensor self, float p=2.) -> Tensor", expose=Expose.NOWHERE)
def _pdist_forward(self: Tensor, p: float) -> Spec:
    if self.ndim != 2:
        raise RuntimeError(f"expected a matrix, not size {list(self._shape)}")
    rows = _cdist_forward.rule(self, self, p, None).shape[0]
    return Spec((rows * (rows - 1) // 2,), self._dtype)


@_pdist_forward.reference
@_pdist_forward.kernel
def _(out: Spec, self: Array, p: float) -> Any:
    rows, columns = self.shape
    if _are_few((rows, rows), columns or 1):
        return NotImplemented
    return kernels.distances(self, self, (rows, rows), p, p == 2)[~np.tri(rows, dtype=bool)]


@_pdist_forward.decomposition
def _(self: Tensor, p: float) -> Tensor:
    pairs = aten.triu_indices(self._shape[0], self._shape[0], 1, device=self.device)
    return aten._cdist_forward(self, self, p, None)[pairs[0], pairs[1]]


@_pdist_forward.derivative("self")
def _(grad: Tensor, self: Tensor, p: float, result: Tensor) -> Tensor:
    rows = aten.arange(self._shape[0], device=self.device)
    is_above = rows.unsqueeze(1) < rows

    def both_ways(listed: Tensor) -> Tensor:
        above = listed.new_zeros(()).masked_scatter(is_above, listed)
        return above + above.mT

    return aten._cdist_backward(both_ways(grad), self, self, p, both_ways(result))


@composite("pdist(Tensor self, float p=2.0) -> Tensor", expose=Expose.FUNCTION, out=False)
def pdist(self: Tensor, p: float) -> Tensor:
    return aten._pdist_forward(widened(self), p).to(self._dtype)
