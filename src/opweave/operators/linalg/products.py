"""Products of vectors, chains of matrix products, and Vandermonde matrices."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import conjugate
from opweave.operators.contractions import dot_along
from opweave.operators.declare import Expose, composite
from opweave.operators.declare.reducing import check_kind
from opweave.operators.linalg.matrices import check_same_dtype
from opweave.operators.softmax import widened

composite("linalg_matmul(Tensor self, Tensor other) -> Tensor", expose=Expose.NOWHERE)(
    lambda self, other: aten.matmul(self, other)
)
composite(
    "linalg_diagonal(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)",
    expose=Expose.NOWHERE,
)(lambda A, offset, dim1, dim2: A.diagonal(offset, dim1, dim2))


@composite("linalg_vecdot(Tensor x, Tensor y, *, int dim=-1) -> Tensor", expose=Expose.NOWHERE)
def vecdot(x: Tensor, y: Tensor, dim: int) -> Any:
    check_kind(x._dtype, "fc")
    check_same_dtype(x, y)
    return dot_along(conjugate(widened(x)), widened(y), dim).to(x._dtype)


@composite(
    "linalg_cross(Tensor self, Tensor other, *, int dim=-1) -> Tensor", expose=Expose.NOWHERE
)
def cross(self: Tensor, other: Tensor, dim: int) -> Any:
    check_kind(self._dtype, "uifc")
    check_same_dtype(self, other)
    if self.ndim != other.ndim or self.size(dim) != 3 or other.size(dim) != 3:
        raise RuntimeError(
            f"expected tensors of one rank with size 3 in dimension {dim}, not sizes "
            f"{list(self._shape)} and {list(other._shape)}"
        )
    geometry.broadcast_shapes(self._shape, other._shape)
    a, b = (each.to(dtypes.accumulator(each._dtype)).unbind(dim) for each in (self, other))
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return aten.stack(parts, dim).to(self._dtype)


@composite("cross(Tensor self, Tensor other, int? dim=None) -> Tensor")
def cross_in_first_fit(self: Tensor, other: Tensor, dim: int | None) -> Any:
    if dim is None and 3 not in self._shape:
        raise RuntimeError(f"no dimension has size 3 in {list(self._shape)}")
    return aten.linalg_cross(self, other, dim=self._shape.index(3) if dim is None else dim)


def _cheapest_product(matrices: list[Tensor]) -> Any:
    """Multiply in the order that takes the fewest operations."""
    sizes, count = [matrices[0]._shape[0], *[each._shape[1] for each in matrices]], len(matrices)
    # For the matrices from `start` to before `end`: the least cost, and where to split for it.
    best = {(start, start + 1): (0, start) for start in range(count)}
    for length in range(2, count + 1):
        for start, end in enumerate(range(length, count + 1)):
            outer = sizes[start] * sizes[end]
            best[start, end] = min(
                (best[start, split][0] + best[split, end][0] + outer * sizes[split], split)
                for split in range(start + 1, end)
            )

    def product(start: int, end: int) -> Any:
        if end == start + 1:
            return matrices[start]
        split = best[start, end][1]
        return aten.mm(product(start, split), product(split, end))

    return product(0, count)


@composite("linalg_multi_dot(Tensor[] tensors) -> Tensor", expose=Expose.NOWHERE)
def multi_dot(tensors: list[Tensor]) -> Any:
    if len(tensors) < 2:
        raise RuntimeError(f"expected at least two tensors, not {len(tensors)}")
    first, *middle, last = tensors
    if first.ndim not in (1, 2) or last.ndim not in (1, 2) or any(x.ndim != 2 for x in middle):
        raise RuntimeError(
            "expected matrices, or vectors at the ends, not sizes "
            f"{[list(each._shape) for each in tensors]}"
        )
    row = first.unsqueeze(0) if first.ndim == 1 else first
    column = last.unsqueeze(1) if last.ndim == 1 else last
    found = _cheapest_product([row, *middle, column])
    return aten._unsafe_view(found, (*first._shape[:-1], *last._shape[1:]))


@composite("chain_matmul(Tensor[] matrices) -> Tensor", expose=Expose.NOWHERE)
def chain(matrices: list[Tensor]) -> Any:
    if not matrices or any(each.ndim != 2 for each in matrices):
        raise RuntimeError(f"expected matrices, not sizes {[list(x._shape) for x in matrices]}")
    return _cheapest_product(matrices) if len(matrices) > 1 else matrices[0].clone()


@overridable
def chain_matmul(*matrices: Tensor, out: Tensor | None = None) -> Any:
    """The product of matrices, multiplied in the cheapest order."""
    return aten.chain_matmul(matrices, **({} if out is None else {"out": out}))


def _powers(x: Tensor, count: int) -> Any:
    """The powers of each element from zero up, along a new last dimension."""
    if count < 0:
        raise RuntimeError(f"N must not be negative, but is {count}")
    is_first = aten.arange(count, device=x.device) == 0
    return aten.where(is_first, x.new_ones(()), x.unsqueeze(-1)).cumprod(-1)


@composite("linalg_vander(Tensor x, *, SymInt? N=None) -> Tensor", out=False, expose=Expose.NOWHERE)
def vander(x: Tensor, N: int | None) -> Any:
    check_kind(x._dtype, "uifc")
    x = x if x.ndim else x.unsqueeze(0)
    if (count := x._shape[-1] if N is None else N) < 2:
        raise RuntimeError(f"N must be greater than 1, but is {count}")
    return _powers(x, count)


@composite("vander(Tensor x, int? N=None, bool increasing=False) -> Tensor", out=False)
def vander_of_vector(x: Tensor, N: int | None, increasing: bool) -> Any:
    if x.ndim != 1:
        raise RuntimeError(f"expected a vector, not size {list(x._shape)}")
    found = _powers(x, x._shape[0] if N is None else N)
    return found if increasing else found.flip(-1)
