"""Grids, products and blocks made from several tensors."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

from opweave.core import promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import function
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite
from opweave.operators.views import replaced

_LONGEST_COMBINATION = 64


@composite(
    "meshgrid(Tensor[] tensors) -> Tensor[]",
    "meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor[]",
    expose=Expose.NOWHERE,
    out=False,
)
def _meshgrid(tensors: list[Tensor], indexing: str = "ij") -> list[Tensor]:
    if indexing not in ("ij", "xy"):
        raise RuntimeError(f"indexing must be 'ij' or 'xy', not {indexing!r}")
    kinds = {(each._dtype, each.device) for each in tensors}
    if len(kinds) != 1 or any(each.ndim > 1 for each in tensors):
        found = [f"{each._dtype} {list(each._shape)} on {each.device}" for each in tensors]
        raise RuntimeError(f"expected one or more vectors of one dtype and device, not {found}")
    dims = list(range(len(tensors)))
    if indexing == "xy":
        dims[:2] = reversed(dims[:2])
    shape, ones = [tensors[dim].numel() for dim in dims], (1,) * len(dims)
    return [
        each.view(replaced(ones, dim, shape[dim])).expand(shape)
        for each, dim in zip(tensors, dims, strict=True)
    ]


@overridable
def meshgrid(*tensors: Any, indexing: str | None = None) -> Any:
    """Each vector spread along its own dimension of a grid. `"xy"` swaps the first two."""
    listed = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    return function("meshgrid")(listed, indexing="ij" if indexing is None else indexing)


def _check_vector(tensor: Tensor) -> None:
    if tensor.ndim != 1:
        raise RuntimeError(f"expected a vector, not size {list(tensor._shape)}")


@composite("cartesian_prod(Tensor[] tensors) -> Tensor", expose=Expose.NOWHERE, out=False)
def _cartesian_prod(tensors: list[Tensor]) -> Any:
    for tensor in tensors:
        _check_vector(tensor)
    if len(tensors) == 1:
        return tensors[0]
    return aten.stack([grid.flatten() for grid in _meshgrid.body(tensors)], 1)


@overridable
def cartesian_prod(*tensors: Tensor) -> Any:
    """A row for each way to choose one element from each vector."""
    return function("cartesian_prod")(tensors)


@composite(
    "combinations(Tensor self, int r=2, bool with_replacement=False) -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def combinations(self: Tensor, r: int, with_replacement: bool) -> Any:
    _check_vector(self)
    if not 0 <= r <= _LONGEST_COMBINATION:
        raise RuntimeError(f"r must be from 0 to {_LONGEST_COMBINATION}, not {r}")
    if r == 0:
        return self.new_empty(0)
    # These are the rising sequences below `span`, moved apart by 1 if elements may not repeat.
    span = max(len(self) if with_replacement else len(self) - r + 1, 0)
    if not span:
        return self.narrow(0, 0, 0).unsqueeze(1).repeat(1, r)
    self.new_empty((math.comb(span + r - 1, r), r))  # refuses at once what can't be allocated
    last = aten.arange(span, device=self.device)
    chosen = last.unsqueeze(1)
    for length in range(2, r + 1):
        total, counts = math.comb(span + length - 1, length), span - last
        parents = aten.repeat_interleave.Tensor(counts, output_size=total)
        shifts = (counts.cumsum(0) - span).index_select(0, parents)
        last = aten.arange(total, device=self.device) - shifts
        chosen = aten.cat([chosen.index_select(0, parents), last.unsqueeze(1)], 1)
    if not with_replacement:
        chosen = chosen + aten.arange(r, device=self.device)
    return aten._unsafe_view(self.index_select(0, chosen.flatten()), chosen._shape)


@composite("block_diag(Tensor[] tensors) -> Tensor", expose=Expose.NOWHERE)
def _block_diag(tensors: list[Tensor]) -> Any:
    if not tensors:
        return aten.empty((1, 0))
    if any(each.ndim > 2 for each in tensors):
        raise RuntimeError(f"blocks have at most 2 dimensions, not {[t.ndim for t in tensors]}")
    blocks = aten.atleast_2d(tensors)
    dtype = reduce(promotion.promote_types, [each._dtype for each in blocks])
    left, right, rows = 0, sum(each._shape[1] for each in blocks), []
    for block in blocks:
        right -= block._shape[1]
        rows.append(aten.constant_pad_nd(block.to(dtype), (left, right)))
        left += block._shape[1]
    return aten.cat(rows)


@overridable
def block_diag(*tensors: Tensor) -> Any:
    """A matrix with the given ones along its diagonal, and zeros elsewhere."""
    return function("block_diag")(tensors)
