"""Looking up rows of a table by number."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import indexing as loops
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.gathering import check_positions
from opweave.operators.indexing import check_same_dtype

_SUM, _MEAN, _MAX = range(3)
_BAGS = "Tensor weight, Tensor indices, Tensor offsets"
_BAG_OPTIONS = (
    "bool scale_grad_by_freq=False, int mode=0, bool sparse=False, "
    "Tensor? per_sample_weights=None, bool include_last_offset=False"
)
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_BAD_OFFSETS = "offsets must start at 0, never decrease, and not exceed the number of indices"


def _check_lookup(weight: Tensor, indices: Tensor, sparse: bool) -> None:
    if sparse:
        raise NotImplementedError("sparse=True is not supported: there are no sparse tensors")
    if len(weight._shape) != 2:
        raise RuntimeError(f"the weight must be 2-D, but has size {list(weight._shape)}")
    check_positions(indices)


@primitive(
    "embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
    "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor"
)
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Spec:
    _check_lookup(weight, indices, sparse)
    return Spec((*indices._shape, weight._shape[1]), weight._dtype)


@embedding.kernel
def _(out: Spec, weight: Array, indices: Array, *options: Any) -> Array:
    return loops.take(weight, 0, indices)


@embedding.decomposition
def _(weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    rows = weight.index_select(0, indices.reshape(indices.numel()))
    return rows.view((*indices._shape, weight._shape[1]))


@embedding.derivative("weight")
def _(
    grad: Tensor, weight_shape: Shape, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool
) -> Any:
    rows = weight_shape[0]
    return aten.embedding_dense_backward(grad, indices, rows, padding_idx, scale_grad_by_freq)


@composite(
    "embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
    "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
    expose=Expose.NOWHERE,
)
def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    places, width = indices.reshape(indices.numel()), grad_output.size(-1)
    rows = grad_output.reshape(indices.numel(), width)
    if by_frequency:
        counts = places.new_zeros((num_weights,)).index_add_(0, places, aten.ones_like(places))
        rows = rows / counts.index_select(0, places).unsqueeze(1)
    total = rows.new_zeros((num_weights, width)).index_add(0, places, rows)
    if 0 <= padding_idx < num_weights:
        total.select(0, padding_idx).zero_()
    return total


@composite(
    "embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, float norm_type)"
    " -> Tensor(a!)",
    expose=Expose.FUNCTION,
)
def embedding_renorm_(self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    _check_lookup(self, indices, sparse=False)
    rows = aten.index.Tensor(self, [indices])
    wide = rows.to(dtypes.accumulator(rows._dtype))
    norms = aten.linalg_vector_norm(wide, norm_type, [-1], True)
    shrunk = (wide * (max_norm / (norms + 1e-7))).to(rows._dtype)
    return self.index_put_([indices], aten.where(norms > max_norm, shrunk, rows))


@composite("one_hot(Tensor self, int num_classes=-1) -> Tensor", expose=Expose.NOWHERE, out=False)
def one_hot(self: Tensor, num_classes: int) -> Tensor:
    if self._dtype is not dtypes.int64:
        raise RuntimeError(f"the classes must be torch.int64, not {self._dtype}")
    if num_classes == -1:
        if self.numel() == 0:
            raise RuntimeError("the number of classes can't be inferred from an empty tensor")
        num_classes = aten.clamp_min(aten.max(self), 0).item() + 1
    return self.new_zeros((*self._shape, num_classes)).scatter_(-1, self.unsqueeze(-1), 1)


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
    _check_lookup(weight, indices, sparse)
    check_positions(offsets)
    if not weight._dtype.is_floating_point:
        raise RuntimeError(f"the weight must be floating point, not {weight._dtype}")
    if indices.ndim != 1 or offsets.ndim != 1 or offsets._shape[0] < include_last_offset:
        raise RuntimeError(
            "indices and offsets must be vectors, and include_last_offset needs an offset, but "
            f"their sizes are {list(indices._shape)} and {list(offsets._shape)}"
        )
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


@_embedding_bag.kernel
def _(out: tuple[Spec, ...], weight: Array, indices: Array, offsets: Array, *options: Any) -> Any:
    _, mode, _, factors, _, padding_idx = options
    is_plain = weight.dtype in (np.float32, np.float64) and weight.flags.c_contiguous
    if mode == _MAX or padding_idx >= 0 or not (is_plain and offsets.size):
        return NotImplemented
    bounds = np.append(offsets, len(indices))
    if offsets[0] or (sizes := bounds[1:] - offsets).min() < 0:
        raise RuntimeError(f"{_BAD_OFFSETS} ({len(indices)}), but are {offsets}")
    owners, count = np.arange(len(sizes)).repeat(sizes), out[0].shape[0]
    if factors is None:
        factors = np.ones(len(indices), weight.dtype)
    bags, sizes = loops.sum_rows(weight, indices, bounds[: count + 1], factors), sizes[:count]
    if mode == _MEAN:
        bags /= np.maximum(sizes, 1).astype(bags.dtype)[:, None]
    return bags, owners, sizes, sizes.copy()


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
    # Padding, and indices in no bag, go to a spare bag.
    used = aten.where((owners < 0) | (indices == padding_idx), bags, owners)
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
