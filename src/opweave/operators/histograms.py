"""Counts of the elements that fall in each bin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import isfinite, prod
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels.reduce import widened
from opweave.operators.declare import UNKNOWN, Expose, Spec, composite, primitive
from opweave.operators.declare.reducing import check_kind

_COUNTED_AT_ONCE = 1 << 16
_WEIGHTED = "Tensor? weight=None, bool density=False) -> (Tensor hist, Tensor bin_edges)"


def _counts(bins: int, x: Array, weights: Array | None, place: Callable[[Array], Array]) -> Array:
    """The number or the weight of the elements that `place` sends to each bin, or just past them.

    It works in parts, since NumPy counts only int64 and weighs only float64.
    """
    step, totals = max(_COUNTED_AT_ONCE, bins), None
    for start in range(0, len(x) or 1, step):
        part = slice(start, start + step)
        amounts = None if weights is None else weights[part].astype(np.float64)
        found = np.bincount(place(x[part]).astype(np.int64, copy=False), amounts, bins)[:bins]
        totals = found if totals is None else np.add(totals, found, out=totals)
    return np.asarray(totals)


@primitive(
    "bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor",
    tags=(Tag.dynamic_output_shape,),
)
def bincount(self: Tensor, weights: Tensor | None, minlength: int) -> Spec:
    check_kind(self._dtype, "ui", NotImplementedError)
    if self.ndim != 1:
        raise RuntimeError(f"expected a vector, not size {list(self._shape)}")
    if minlength < 0:
        raise RuntimeError(f"minlength must not be negative, but is {minlength}")
    if weights is None:
        return Spec((UNKNOWN,), dtypes.int64)
    check_kind(weights._dtype, "buif")
    if weights._shape != self._shape:
        raise RuntimeError(
            f"weights must have size {list(self._shape)}, not {list(weights._shape)}"
        )
    return Spec((UNKNOWN,), dtypes.float32 if weights._dtype is dtypes.float32 else dtypes.float64)


@bincount.kernel
def _(out: Spec, self: Array, weights: Array | None, minlength: int) -> Array:
    low, high = int(self.min(initial=0)), int(self.max(initial=0))
    bins = max(high + 1 if self.size else 0, minlength)
    if low < 0 or bins > 1 << 48:
        raise RuntimeError(f"bins are numbered from 0 and must fit in memory, not {low} to {bins}")
    return _counts(bins, self, weights, lambda part: part)


def _describe(self: Tensor, bins: int, weight: Tensor | None) -> tuple[Spec, Spec]:
    check_kind(self._dtype, "f", NotImplementedError)
    if bins <= 0:
        raise RuntimeError(f"there must be at least one bin, not {bins}")
    if weight is not None and (weight._dtype is not self._dtype or weight._shape != self._shape):
        raise RuntimeError(
            f"weight must be {self._dtype} of size {list(self._shape)}, not {weight._dtype} of "
            f"size {list(weight._shape)}"
        )
    return Spec((bins,), self._dtype), Spec((bins + 1,), self._dtype)


def _outer_edges(x: Array, given: Sequence[float] | None, margin: float) -> tuple[float, float]:
    """The range of the bins, by default that of the data. A single point gets a `margin`."""
    low, high = map(float, given or ((x.min(), x.max()) if x.size else (0, 1)))
    if not (isfinite(low) and isfinite(high) and low <= high):
        raise RuntimeError(f"the range [{low}, {high}] must be finite and rising")
    return (low, high) if low < high else (low - margin, high + margin)


@primitive("histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor")
def histc(self: Tensor, bins: int, min: float, max: float) -> Spec:
    return _describe(self, bins, None)[0]


@histc.kernel
def _(out: Spec, self: Array, bins: int, min: float, max: float) -> Array:
    low, high = _outer_edges(self, None if min == max else (min, max), 1)

    def place(part: Array) -> Array:
        x = widened(part)
        places = ((x - low) * bins / (high - low)).astype(np.int64).clip(0, bins - 1)
        return np.where((x >= low) & (x <= high), places, bins)

    return _counts(bins, self.reshape(-1), None, place)


@primitive(
    f"histogram.bins_tensor(Tensor self, Tensor bins, *, {_WEIGHTED}",
    out="bins_tensor_out(hist, bin_edges)",
)
def histogram(
    self: Tensor, bins: Tensor, weight: Tensor | None, density: bool
) -> tuple[Spec, Spec]:
    if bins.ndim != 1 or bins._dtype is not self._dtype:
        raise RuntimeError(
            f"bins must be a vector of {self._dtype}, not size {list(bins._shape)} of {bins._dtype}"
        )
    return _describe(self, bins._shape[0] - 1, weight)


@histogram.kernel
def _binned(out: Any, self: Array, bins: Array, weight: Array | None, density: bool) -> Any:
    edges, count = widened(bins), len(bins) - 1

    def place(part: Array) -> Array:
        x = widened(part)
        inside = (x >= edges[0]) & (x <= edges[-1])
        return np.where(inside, edges[1:-1].searchsorted(x, "right"), count)

    counts = _counts(count, self.reshape(-1), None if weight is None else weight.reshape(-1), place)
    return counts / counts.sum() / np.diff(edges) if density else counts, bins.copy()


@primitive(
    f"histogram.bin_ct(Tensor self, int bins=100, *, float[]? range=None, {_WEIGHTED}",
    out="bin_ct_out(hist, bin_edges)",
)
def even_histogram(
    self: Tensor, bins: int, range: Sequence[float] | None, weight: Tensor | None, density: bool
) -> tuple[Spec, Spec]:
    if range is not None and len(range) != 2:
        raise RuntimeError(f"range must be two numbers, not {list(range)}")
    return _describe(self, bins, weight)


@even_histogram.kernel
def _(out: Any, self: Array, bins: int, range: Any, weight: Array | None, density: bool) -> Any:
    edges = np.linspace(*_outer_edges(self, range, 0.5), bins + 1)
    return _binned(out, self, edges.astype(self.dtype), weight, density)


def _edges_by_column(columns: list[Tensor], bins: Any, ends: Sequence[float] | None) -> list[Any]:
    bins = bins if isinstance(bins, tuple | list) else [bins] * len(columns)
    if len(bins) != len(columns) or (ends is not None and len(ends) != 2 * len(columns)):
        raise RuntimeError(
            f"points with {len(columns)} coordinates need that many bins and twice that many "
            f"ends in range, not {len(bins)} and {ends and len(ends)}"
        )
    if any(isinstance(each, Tensor) for each in bins):
        return [
            aten.histogram(x[:0], edges.detach())[1] for x, edges in zip(columns, bins, strict=True)
        ]
    return [
        aten.histogram(x, bins[i], range=ends and ends[2 * i : 2 * i + 2])[1]
        for i, x in enumerate(columns)
    ]


@composite(
    *[
        f"histogramdd{overload}(Tensor self, {bins} bins, float[]? range=None, Tensor? weight=None,"
        " bool density=False) -> (Tensor hist, Tensor[] bin_edges)"
        for overload, bins in (
            ("", "int[]"),
            (".int_bins", "int"),
            (".TensorList_bins", "Tensor[]"),
        )
    ],
    expose=Expose.FUNCTION,
    out=False,
)
def histogramdd(self: Tensor, bins: Any, range: Any, weight: Tensor | None, density: bool) -> Any:
    if self.ndim < 2 or self._shape[-1] == 0:
        raise RuntimeError(f"expected points in the last dimension, not size {list(self._shape)}")
    if (rank := self._shape[-1]) > geometry.MAX_DIMS:
        raise RuntimeError(f"a histogram has at most {geometry.MAX_DIMS} dimensions, not {rank}")
    _describe(self[..., 0], 1, weight)
    columns = list(self.detach().flatten(0, -2).unbind(1))
    edges = _edges_by_column(columns, bins, range)
    geometry.check_shape(shape := [each._shape[0] - 1 for each in edges])
    amounts = aten.ones_like(columns[0]) if weight is None else weight.detach().flatten()
    places = self.new_zeros((), dtype=dtypes.int64)
    volumes = self.new_ones((), dtype=dtypes.float64)
    for x, each, count in zip(columns, edges, shape, strict=True):
        amounts = aten.where((x >= each[0]) & (x <= each[-1]), amounts, 0)
        places = places * count + aten.searchsorted(each[1:-1], x, right=True)
        volumes = volumes.unsqueeze(-1) * each.diff()
    counts = volumes.new_zeros(prod(shape)).index_add(0, places, amounts.double()).view(shape)
    return (counts / counts.sum() / volumes if density else counts).to(self._dtype), edges
