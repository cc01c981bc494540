"""Reducing bags of embeddings."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite

_SUM, _MEAN, _MAX = range(3)
_BAGS = "Tensor weight, Tensor indices, Tensor offsets"
_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"


@composite(
    f"embedding_bag.padding_idx({_BAGS}, bool scale_grad_by_freq, int mode, bool sparse, "
    f"Tensor? per_sample_weights, bool include_last_offset, int? padding_idx) -> {_RESULTS}",
    expose=Expose.FUNCTION,
    out=False,
)
def embedding_bag_with_padding(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[Tensor, ...]:
    """The bags, each index's bag, each bag's size, and for maxima the rows that they are from."""
    (table_rows, width), count = weight.shape, len(offsets) - include_last_offset
    positions = aten.arange(len(indices), device=indices.device)
    bag_of = aten.searchsorted(offsets.long(), positions, right=True) - 1
    # Padding, and whatever follows the last offset, goes to a spare bag.
    slots = bag_of
    if padding_idx is not None:
        if not -table_rows <= padding_idx < table_rows:
            raise RuntimeError(f"padding_idx {padding_idx} is outside a table of {table_rows} rows")
        slots = slots.masked_fill(indices == padding_idx % table_rows, count)
    rows = aten.embedding(weight, indices, -1, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    sizes = slots.new_zeros(count + 1).index_add(0, slots, aten.ones_like(slots))[:count]
    blank, sources = rows.new_zeros(count + 1, width), sizes
    if mode == _MAX:
        spread = slots.unsqueeze(1).expand(-1, width)
        maxima = blank.scatter_reduce(0, spread, rows.detach(), "amax", include_self=False)
        # The first of equal rows takes the gradient. An empty bag points past the last row.
        losers = rows < maxima.gather(0, spread)
        candidates = aten.where(losers, len(indices), positions.unsqueeze(1))
        first = aten.full_like(blank, len(indices), dtype=dtypes.int64)
        first = first.scatter_reduce(0, spread, candidates, "amin")[:count]
        bags = aten.pad(rows, (0, 0, 0, 1)).gather(0, first)
        sources = aten.pad(indices, (0, 1))[first]
    else:
        bags = blank.index_add(0, slots, rows)[:count]
        bags = bags / sizes.clamp_min(1).unsqueeze(1) if mode == _MEAN else bags
    return bags, bag_of, sizes, sources


@composite(
    f"embedding_bag({_BAGS}, bool scale_grad_by_freq=False, int mode=0, bool sparse=False, "
    f"Tensor? per_sample_weights=None, bool include_last_offset=False) -> {_RESULTS}",
    expose=Expose.FUNCTION,
    out=False,
)
def embedding_bag(*arguments: Any) -> tuple[Tensor, ...]:
    return aten.embedding_bag.padding_idx(*arguments, None)
