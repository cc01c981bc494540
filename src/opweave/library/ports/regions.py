"""torchvision's pooling over regions of interest.

Every kind but the maximum is linear and treats the two axes apart. A region is then two small
matrices that weigh its rows and its columns, and the gradient uses their transposes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.library.ports.defining import port, port_as_unsupported, require, values_of, widened
from opweave.operators.numpy_exchange import from_numpy

_MOST_SAMPLES = 1 << 20  # along one axis of one region
_BINS = "float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SHAPE = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
# From a region's two ends, the number of bins and the axis's length, to weights [bins, length].
Weigher = Callable[[Any, Any, int, int], Array]

port_as_unsupported(
    "torchvision::qroi_align(Tensor input, Tensor rois, float input_scale, int input_zero_point, "
    f"float rois_scale, int rois_zero_point, {_BINS}, int sampling_ratio, bool aligned) -> Tensor"
)


class _Grid(NamedTuple):
    rois: Tensor
    scale: float
    height: int
    width: int

    def boxes(self, shape: Any, dtype: dtypes.dtype) -> list[tuple[int, Array]]:
        """Each region's image and its corners."""
        require(len(shape) == 4, f"the input must be [N, C, H, W], not {shape}")
        require(self.rois.shape[1:] == (5,), f"rois must be [K, 5], not {self.rois.shape}")
        require(self.rois.dtype is dtype, f"rois are {self.rois.dtype}, and the input {dtype}")
        require(self.height > 0 < self.width, "the output's height and width must be positive")
        rows = values_of(self.rois)
        require(np.isfinite(rows).all(), "rois must be finite")
        images = np.trunc(rows[:, 0])
        require(((images >= 0) & (images < shape[0])).all(), "a roi names an image that is absent")
        return list(zip(images.astype(int).tolist(), rows[:, 1:] * self.scale, strict=True))

    def weighed(
        self, shape: Any, dtype: dtypes.dtype, weigh: Weigher
    ) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """For each region, the index of the pixels that count, and their weights on each axis."""
        for image, (left, top, right, bottom) in self.boxes(shape, dtype):
            rows, down = _trimmed(weigh(top, bottom, self.height, shape[2]))
            columns, across = _trimmed(weigh(left, right, self.width, shape[3]))
            yield (image, slice(None), rows, columns), down, across


def _trimmed(weights: Array) -> tuple[slice, Tensor]:
    used = np.flatnonzero(weights.any(0))
    span = slice(int(used[0]), int(used[-1]) + 1) if used.size else slice(0, 0)
    return span, from_numpy(np.ascontiguousarray(weights[:, span]))


def _sampled(ratio: int, aligned: bool, start: Any, end: Any, bins: int, length: int) -> Array:
    """Each bin is the mean of evenly spaced samples, each between two pixels."""
    if aligned:
        start, end = start - 0.5, end - 0.5
    step = (end - start if aligned else np.maximum(end - start, 1)) / bins
    count = ratio if ratio > 0 else math.ceil(step)
    require(count * bins <= _MOST_SAMPLES, f"a roi needs over {_MOST_SAMPLES} samples on an axis")
    weights = np.zeros((bins, length), start.dtype)
    if count > 0 and length:
        own, samples = np.arange(bins)[:, None], np.arange(count, dtype=start.dtype) + 0.5
        places = start + own.astype(start.dtype) * step + samples * step / count
        counts = (places >= -1) & (places <= length)
        above, low = np.modf(places.clip(0, length - 1))
        low = low.astype(int)
        np.add.at(weights, (own, low), counts * (1 - above) / count)
        np.add.at(weights, (own, np.minimum(low + 1, length - 1)), counts * above / count)
    return weights


def _whole_bins(start: Any, end: Any, bins: int, extra: int, limit: int) -> tuple[Array, Array]:
    """Where each bin begins and ends, in whole pixels."""
    first, last = (math.copysign(math.floor(abs(float(x)) + 0.5), x) for x in (start, end))
    step = start.dtype.type(max(last - first + extra, 1)) / bins
    edges = np.arange(bins + 1, dtype=start.dtype) * step
    lows, highs = np.floor(edges[:-1]) + first, np.ceil(edges[1:]) + first
    return lows.clip(0, limit).astype(int), highs.clip(0, limit).astype(int)


def _averaged(start: Any, end: Any, bins: int, length: int) -> Array:
    lows, highs = (each[:, None] for each in _whole_bins(start, end, bins, 0, length - 1))
    inside = (lows <= np.arange(length)) & (np.arange(length) < highs)
    return (inside / np.maximum(highs - lows, 1)).astype(start.dtype)


def _pool(input: Tensor, grid: _Grid, weigh: Weigher, *, by_position: bool) -> Tensor:
    """With `by_position`, each bin reads channels of its own."""
    regions, source = list(grid.weighed(input.shape, input.dtype, weigh)), widened(input)
    channels, spare = divmod(input.shape[1], grid.height * grid.width if by_position else 1)
    require(not spare, "input channels must be a multiple of pooling height * pooling width")
    out = source.new_zeros((len(regions), channels, grid.height, grid.width))
    for number, (index, down, across) in enumerate(regions):
        if by_position:
            pixels = source[index].unflatten(0, out.shape[1:])
            out[number] = (pixels * _outer(down, across)).sum((-2, -1))
        else:
            out[number] = down @ aten.linear(source[index], across)
    return out.to(input.dtype)


def _outer(down: Tensor, across: Tensor) -> Tensor:
    return down[:, None, :, None] * across[:, None, :]


def _spread(grad: Tensor, grid: _Grid, weigh: Weigher, shape: Any, *, by_position: bool) -> Tensor:
    source = widened(grad)
    out = source.new_zeros(shape)
    for part, (index, down, across) in zip(
        source, grid.weighed(shape, grad.dtype, weigh), strict=True
    ):
        if by_position:
            out[index].add_((part[..., None, None] * _outer(down, across)).flatten(0, 2))
        else:
            out[index].add_(down.t() @ part @ across)
    return out.to(grad.dtype)


def _with_channels(out: Tensor) -> tuple[Tensor, Tensor]:
    channels = aten.arange(math.prod(out.shape[1:]), dtype=dtypes.int32)
    return out, channels.view(out.shape[1:]).expand(out.shape).contiguous()


@port(
    f"torchvision::roi_align(Tensor input, Tensor rois, {_BINS}, int sampling_ratio, bool aligned)"
    " -> Tensor"
)
def roi_align(input: Tensor, *rest: Any) -> Tensor:
    return _pool(input, _Grid(*rest[:4]), partial(_sampled, *rest[4:]), by_position=False)


@port(
    f"torchvision::_roi_align_backward(Tensor grad, Tensor rois, {_BINS}, {_SHAPE}, "
    "int sampling_ratio, bool aligned) -> Tensor"
)
def _roi_align_backward(grad: Tensor, *rest: Any) -> Tensor:
    weigh = partial(_sampled, *rest[8:])
    return _spread(grad, _Grid(*rest[:4]), weigh, rest[4:8], by_position=False)


@port(
    f"torchvision::ps_roi_align(Tensor input, Tensor rois, {_BINS}, int sampling_ratio)"
    " -> (Tensor, Tensor)"
)
def ps_roi_align(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    weigh = partial(_sampled, rest[4], True)
    return _with_channels(_pool(input, _Grid(*rest[:4]), weigh, by_position=True))


@port(
    "torchvision::_ps_roi_align_backward(Tensor grad, Tensor rois, Tensor channel_mapping, "
    f"{_BINS}, int sampling_ratio, {_SHAPE}) -> Tensor"
)
def _ps_roi_align_backward(grad: Tensor, rois: Tensor, channels: Tensor, *rest: Any) -> Tensor:  # noqa: ARG001
    weigh = partial(_sampled, rest[3], True)
    return _spread(grad, _Grid(rois, *rest[:3]), weigh, rest[4:], by_position=True)


@port(f"torchvision::ps_roi_pool(Tensor input, Tensor rois, {_BINS}) -> (Tensor, Tensor)")
def ps_roi_pool(input: Tensor, *grid: Any) -> tuple[Tensor, Tensor]:
    return _with_channels(_pool(input, _Grid(*grid), _averaged, by_position=True))


@port(
    "torchvision::_ps_roi_pool_backward(Tensor grad, Tensor rois, Tensor channel_mapping, "
    f"{_BINS}, {_SHAPE}) -> Tensor"
)
def _ps_roi_pool_backward(grad: Tensor, rois: Tensor, channels: Tensor, *rest: Any) -> Tensor:  # noqa: ARG001
    return _spread(grad, _Grid(rois, *rest[:3]), _averaged, rest[3:], by_position=True)


@port(f"torchvision::roi_pool(Tensor input, Tensor rois, {_BINS}) -> (Tensor, Tensor)")
def roi_pool(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    grid = _Grid(*rest)
    boxes, source = grid.boxes(input.shape, input.dtype), values_of(input)
    _, channels, height, width = source.shape
    out = np.zeros((len(boxes), channels, grid.height, grid.width), source.dtype)
    places = np.full(out.shape, -1, np.int32)
    for number, (image, (left, top, right, bottom)) in enumerate(boxes):
        rows = zip(*_whole_bins(top, bottom, grid.height, 1, height), strict=True)
        columns = list(zip(*_whole_bins(left, right, grid.width, 1, width), strict=True))
        for i, (y0, y1) in enumerate(rows):
            for j, (x0, x1) in enumerate(columns):
                if (pixels := source[image, :, y0:y1, x0:x1]).size:
                    pixels = pixels.reshape(channels, -1)
                    y, x = np.divmod(pixels.argmax(1), x1 - x0)
                    out[number, :, i, j] = pixels.max(1)
                    places[number, :, i, j] = (y0 + y) * width + x0 + x
    return from_numpy(out).to(input.dtype), from_numpy(places)


@port(
    f"torchvision::_roi_pool_backward(Tensor grad, Tensor rois, Tensor argmax, {_BINS}, {_SHAPE})"
    " -> Tensor"
)
def _roi_pool_backward(grad: Tensor, rois: Tensor, argmax: Tensor, *rest: Any) -> Tensor:
    batch, channels, height, width = shape = rest[3:]
    images = np.array([image for image, _ in _Grid(rois, *rest[:3]).boxes(shape, grad.dtype)], int)
    source = values_of(grad)
    # An empty bin's place is -1, which the spare element at the end takes.
    out = np.zeros((batch, channels, height * width + 1), source.dtype)
    index = images[:, None, None, None], np.arange(channels)[:, None, None], argmax.numpy()
    np.add.at(out, index, source)
    return from_numpy(out[..., :-1].copy().reshape(shape)).to(grad.dtype)
