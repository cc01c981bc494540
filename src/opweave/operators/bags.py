"""Looking up rows of a table, and combining those of each bag."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels import bags as loops
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.embedding import check_lookup
from opweave.operators.gathering import check_positions
from opweave.operators.indexing import check_same_dtype
from opweave.operators.softmax import check_floating, widened

_SUM, _MEAN, _MAX = range(3)
_BAGS = "Tensor weight, Tensor indices, Tensor offsets"
_BAG_OPTIONS = (
    "bool scale_grad_by_freq=False, int mode=0, bool sparse=False, "
    "Tensor? per_sample_weights=None, bool include_last_offset=False"
)
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_BAD_OFFSETS = "offsets must start at 0, never decrease, and not exceed the number of indices"


@primitive(f"_embedding_bag({_BAGS}, {_BAG_OPTIONS}, int padding_idx=-1) -> {_FOUR}")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> tuple[Spec, ...]:
    """The bags, the bag of each index, the bags' sizes, and the rows that the maxima are from."""
    check_lookup(weight, indices, sparse)
    check_positions(offsets)
    if not weight._dtype.is_floating_point:
        raise RuntimeError(f"the weight must be floating point, not {weight._dtype}")
    if indices.ndim != 1 or offsets.ndim != 1 or offsets._shape[0] < include_last_offset:
        raise RuntimeError(
            "indices and offsets must be vectors, and include_last_offset needs an offset, but "
            f"their sizes are {list(indices._shape)} and {list(offsets._shape)}"
        )
    if mode == _MAX and scale_grad_by_freq:
        raise RuntimeError("scale_grad_by_freq needs mode 0 (sum) or 1 (mean)")
    if mode not in (_SUM, _MEAN, _MAX):
        raise RuntimeError(f"mode must be 0 (sum), 1 (mean) or 2 (max), not {mode}")
    if per_sample_weights is not None:
        check_same_dtype(weight, per_sample_weights)
        if mode != _SUM or per_sample_weights._shape != indices._shape:
            raise RuntimeError("per_sample_weights need mode='sum', and one value for each index")
    shape = (offsets._shape[0] - int(include_last_offset), weight._shape[1])
    counting = promotion.promote_types(indices._dtype, offsets._dtype)
    sizes = (indices._shape, shape[:1], shape if mode == _MAX else shape[:1])
    return Spec(shape, weight._dtype), *[Spec(each, counting) for each in sizes]


@_embedding_bag.reference
@_embedding_bag.kernel
def _(out: tuple[Spec, ...], weight: Array, indices: Array, offsets: Array, *options: Any) -> Any:
    _, mode, _, factors, _, padding_idx = options
    if weight.itemsize == 1 or not offsets.size:
        return NotImplemented
    bounds = np.append(offsets, len(indices)).astype(np.int64, copy=False)
    if offsets[0] or (sizes := bounds[1:] - offsets).min() < 0:
        raise RuntimeError(f"{_BAD_OFFSETS} ({len(indices)}), but are {offsets}")
    owners, bounds = np.arange(len(sizes)).repeat(sizes), bounds[: out[0].shape[0] + 1]
    if factors is None:
        factors = np.broadcast_to(np.ones((), weight.dtype), indices.shape)
    if padding_idx >= 0:
        kept = np.flatnonzero(indices != padding_idx)
        indices, factors, bounds = indices[kept], factors[kept], kept.searchsorted(bounds)
    sizes = np.diff(bounds)
    if mode == _MAX:
        bags, sources = loops.maxima(weight, indices, bounds)
        return bags, owners, sizes, sources
    bags = loops.sums(weight, indices, bounds, factors)
    if mode == _MEAN:
        bags /= np.maximum(sizes, 1).astype(bags.dtype)[:, None]
    return bags, owners, sizes, sizes.copy()


def _counted_in(owners: Tensor, indices: Tensor, padding_idx: int, bags: int) -> Tensor:
    """The bag that each index counts in. Padding, and indices in no bag, go to a spare one."""
    return aten.where((owners < 0) | (indices == padding_idx), bags, owners)


def _first_maxima(rows: Tensor, owners: Tensor, bags: int) -> Any:
    """For each bag and column, the first of `rows` with its maximum. For none, the row count."""
    count, width = rows._shape
    tops = rows.new_zeros((bags, width)).index_reduce(0, owners, rows, "amax", include_self=False)
    is_top = (rows == tops.index_select(0, owners)) | rows.isnan()
    places = aten.where(is_top, aten.arange(count, device=rows.device).unsqueeze(1), count)
    return places.new_full((bags, width), count).index_reduce(0, owners, places, "amin")


@_embedding_bag.decomposition
def _(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> tuple[Any, ...]:
    by_frequency, mode, _, factors, _, padding_idx = options
    specs = _embedding_bag.rule(weight, indices, offsets, *options)
    (bags, width), count, counting = specs[0].shape, indices._shape[0], specs[1].dtype
    bounds = aten.cat([offsets, offsets.new_full((1,), count)])
    aten._assert_async((offsets[:1] == 0).all() & (bounds[1:] >= offsets).all(), _BAD_OFFSETS)
    starts = offsets.new_zeros((count + 1,)).index_add_(0, offsets, aten.ones_like(offsets))
    owners = starts[:count].cumsum(0) - 1
    used = _counted_in(owners, indices, padding_idx, bags)
    sizes = used.new_zeros((bags + 1,)).index_add_(0, used, aten.ones_like(used))[:bags]
    rows = aten.embedding(weight, indices, padding_idx, by_frequency)
    rows, sources = rows.to(dtypes.accumulator(weight._dtype)), sizes.clone()
    if mode == _MAX:
        places = _first_maxima(rows.detach(), used, bags + 1)[:bags]
        result = aten.cat([rows, rows.new_zeros((1, width))]).gather(0, places)
        sources = aten.cat([indices, indices.new_zeros((1,))])[places]
    else:
        terms = rows if factors is None else rows * factors.unsqueeze(1)
        result = rows.new_zeros((bags + 1, width)).index_add(0, used, terms)[:bags]
        result = result / sizes.clamp_min(1).unsqueeze(1) if mode == _MEAN else result.clone()
    return result.to(weight._dtype), *[each.to(counting) for each in (owners, sizes, sources)]


def _with_spare_row(bags: Tensor) -> Tensor:
    return aten.constant_pad_nd(bags, (0, 0, 0, 1))


def _sums_by_row(
    rows: int, targets: Tensor, table: Tensor, sources: Tensor, factors: Tensor
) -> Tensor:
    """For each of `rows` rows, the sum of `factors * table[sources]` where it is the target.

    That is itself a sum in bags, once the terms are sorted by their targets.
    """
    ordered, order = targets.sort(stable=True)
    offsets = aten.searchsorted(ordered, aten.arange(rows + 1, device=table.device))
    options = (False, _SUM, False, factors[order], True)
    return aten._embedding_bag(table, sources[order], offsets, *options)[0]


@_embedding_bag.derivative("weight")
def _(
    grad: Tensor,
    weight_shape: Shape,
    indices: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int,
    result1: Tensor,
    result2: Tensor,
    result3: Tensor,
) -> Tensor:
    grad, sizes, rows = widened(grad), result2.unsqueeze(1), weight_shape[0]
    if mode == _MAX:
        shares = aten.where(sizes > 0, grad, 0)
        total = grad.new_zeros(weight_shape)
        return total if known(rows == 0) else total.scatter_add(0, result3, shares)
    if mode == _MEAN:
        grad = grad / sizes.clamp_min(1)
    given = per_sample_weights
    factors = grad.new_ones(indices._shape) if given is None else widened(given)
    if scale_grad_by_freq:
        counts = indices.new_zeros((rows,)).index_add_(0, indices, aten.ones_like(indices))
        factors = factors / counts[indices]
    used = _counted_in(result1, indices, padding_idx, grad._shape[0])
    return _sums_by_row(rows, indices, _with_spare_row(grad), used, factors)


@_embedding_bag.derivative("per_sample_weights")
def _(grad: Tensor, weight: Tensor, indices: Tensor, padding_idx: int, result1: Tensor) -> Tensor:
    used = _counted_in(result1, indices, padding_idx, grad._shape[0])
    products = aten._dots_of_rows(weight, indices, _with_spare_row(grad), used)
    return aten.where(used == grad._shape[0], 0, products)


@primitive(
    "_dots_of_rows(Tensor first, Tensor of_first, Tensor second, Tensor of_second) -> Tensor",
    expose=Expose.NOWHERE,
    out=False,
)
def dots_of_rows(first: Tensor, of_first: Tensor, second: Tensor, of_second: Tensor) -> Spec:
    """`(first[of_first] * second[of_second]).sum(1)`, without those rows' copies."""
    check_lookup(first, of_first, sparse=False)
    check_lookup(second, of_second, sparse=False)
    check_same_dtype(first, second)
    check_floating(first._dtype)
    if of_first.ndim != 1 or (of_first._shape, first._shape[1]) != (
        of_second._shape,
        second._shape[1],
    ):
        raise RuntimeError("expected tables of one width, and vectors of one length")
    return Spec(of_first._shape, first._dtype)


dots_of_rows.kernel(lambda out, *arrays: loops.dots(*arrays))
dots_of_rows.decomposition(lambda first, i, second, j: (first[i] * second[j]).sum(1))


@composite(
    f"embedding_bag({_BAGS}, {_BAG_OPTIONS}) -> {_FOUR}",
    f"embedding_bag.padding_idx({_BAGS}, bool scale_grad_by_freq, int mode, bool sparse, "
    f"Tensor? per_sample_weights, bool include_last_offset, int? padding_idx) -> {_FOUR}",
    out=False,
)
def embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Any:
    *options_before, padding_idx = options if len(options) == 6 else (*options, None)
    if padding_idx is not None:
        if not -(rows := weight.size(0)) <= padding_idx < rows:
            raise RuntimeError(f"padding_idx {padding_idx} is out of bounds for {rows} rows")
        padding_idx %= rows
    padding = -1 if padding_idx is None else padding_idx
    return aten._embedding_bag.default.call((weight, indices, offsets, *options_before, padding))
