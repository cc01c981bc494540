"""Resizing, one axis at a time: each result is a weighted sum of a few positions of the input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import DType, compute_dtype, contiguous, require_shape, rows_per_task
from opweave.native import (
    Var,
    array_arg,
    cast,
    current_target,
    fma,
    kernel,
    loop,
    math,
    parallel,
    require,
    select,
    value_type,
    vectors,
)

# The positions and the weights of the terms of each result, both `(terms, results)`.
Taps = tuple[np.ndarray, np.ndarray]

_BYTE, _DOUBLE = np.dtype(np.uint8), np.dtype(np.float64)
# Below this many elements behind the axis, vectors run across the axis too.
_NARROW = 8


class Axis(NamedTuple):
    """How one axis is resized."""

    mode: str
    antialias: bool
    align_corners: bool
    size: int
    new_size: int
    scale_factor: float | None


def _cubic(distance: Any, sharpness: float) -> Any:
    """Keys' cubic convolution kernel."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = sharpness * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


# The radius of each filter, and its value at a distance.
_FILTERS: dict[str, tuple[int, Callable[[Any], Any]]] = {
    "linear": (1, lambda distance: np.maximum(1 - distance, 0)),
    "cubic": (2, lambda distance: _cubic(distance, -0.5)),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)),
}


def _pace(axis: Axis, real: Any) -> Any:
    """The distance in the input between neighbouring results."""
    if axis.align_corners:
        return real(axis.size - 1) / real(axis.new_size - 1) if axis.new_size > 1 else real(0)
    # Keeping or doubling every pixel comes before a factor that only rounds to that size.
    is_whole = axis.mode == "nearest" and axis.new_size in (axis.size, 2 * axis.size)
    if axis.scale_factor and axis.scale_factor > 0 and not is_whole:
        return real(1 / axis.scale_factor)
    return real(axis.size) / real(axis.new_size)


def _filtered(axis: Axis, pace: Any, centres: np.ndarray) -> Taps:
    """A filter that widens with the pace, cut off at the edges."""
    radius, shape = _FILTERS[axis.mode]
    stretch = max(pace, 1)
    first = np.maximum(np.floor(centres - radius * stretch + 0.5), 0).astype(np.int64)
    positions = first + np.arange(min(2 * ceil(radius * stretch) + 1, axis.size))[:, None]
    weights = shape(abs(positions.astype(centres.dtype) - centres + 0.5) / stretch)
    weights = weights * (positions < axis.size)
    totals = weights.sum(0)
    return positions, weights / np.where(totals == 0, 1, totals)


def _exact_taps(axis: Axis, real: Any) -> Taps:
    pace, steps = _pace(axis, real), np.arange(axis.new_size, dtype=real)
    if axis.antialias:
        return _filtered(axis, pace, (steps + 0.5) * pace)
    if axis.mode.startswith("nearest"):
        places = (steps + 0.5 * (axis.mode == "nearest-exact")) * pace
        return places.astype(np.int64)[None], np.ones((1, axis.new_size))
    places = steps * pace if axis.align_corners else (steps + 0.5) * pace - 0.5
    if axis.mode == "linear":
        places = np.maximum(places, 0)
    below, radius = np.floor(places), _FILTERS[axis.mode][0]
    offsets = np.arange(1 - radius, radius + 1)[:, None]
    distance = abs(offsets.astype(real) - (places - below))
    weights = 1 - distance if axis.mode == "linear" else _cubic(distance, -0.75)
    return below.astype(np.int64) + offsets, weights


def _fixed_point(positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights as 8-bit images are resized with: one for each position, rounded to 16 bits."""
    for tap in range(1, len(weights)):
        repeats = positions[tap] == positions[tap - 1]
        weights[tap, repeats] += weights[tap - 1, repeats]
        weights[tap - 1, repeats] = 0
    bits = next((n for n in range(22) if weights.max() * 2 ** (n + 1) + 0.5 >= 1 << 15), 22)
    return np.trunc(weights * 2**bits + np.copysign(0.5, weights)) / 2**bits


def _transposed(positions: np.ndarray, weights: np.ndarray, size: int) -> Taps:
    taps, results = np.nonzero(weights)
    order = np.argsort(positions[taps, results], kind="stable")
    taps, results = taps[order], results[order]
    sources = positions[taps, results]
    ranks = np.arange(len(sources)) - np.searchsorted(sources, sources)
    shape = (ranks.max(initial=0) + 1, size)
    new_positions, new_weights = np.zeros(shape, np.int64), np.zeros(shape)
    new_positions[ranks, sources], new_weights[ranks, sources] = results, weights[taps, results]
    return new_positions, new_weights


@lru_cache(64)
def _taps(axis: Axis, dtype: DType, transposed: bool, repeats: int) -> Taps:
    """The taps of an axis that is merged with the `repeats` elements behind it."""
    is_image = dtype == _BYTE and not axis.mode.startswith("nearest")
    real = _DOUBLE if is_image else compute_dtype(dtype)
    positions, weights = _exact_taps(axis, real.type)
    positions = positions.clip(0, axis.size - 1)
    if is_image:
        weights = _fixed_point(positions, weights)
    if transposed:
        positions, weights = _transposed(positions, weights, axis.size)
    positions = (positions[..., None] * repeats + np.arange(repeats)).reshape(len(positions), -1)
    # Gathers are quicker with narrow positions.
    counter = np.int32 if max(axis.size, axis.new_size) * repeats < 1 << 31 else np.int64
    return positions.astype(counter), np.ascontiguousarray(weights.repeat(repeats, 1), real)


@kernel
def resample_kernel(
    source: DType, result: DType, real: DType, counter: DType, along_axis: bool
) -> None:
    """`run(out, x, positions, weights)` on `(outer, axis, inner)`; `inner` is 1 if `along_axis`."""
    out = array_arg("out", result, 3, writable=True, contiguous=True)
    x = array_arg("x", source, 3, contiguous=True)
    positions = array_arg("positions", counter, 2, contiguous=True)
    weights = array_arg("weights", real, 2, contiguous=True)
    (outer, size, inner), (taps, results) = x.shape, positions.shape
    require_shape(out, outer, results, 1 if along_axis else inner)
    require_shape(x, outer, size, out.shape[2])
    require_shape(weights, taps, results)
    for at in loop(taps * results):
        require((positions.data[at] >= 0) & (positions.data[at] < size), "a tap is out of range")
    type, lanes = value_type(real), current_target().lanes(real)
    rows, width = (outer, results) if along_axis else (outer * results, inner)
    for row in parallel(rows, rows_per_task(width * taps)):
        plane, column = (row, 0) if along_axis else (row // results, row % results)
        start = x.data + plane * size * inner
        for index, mask in vectors(width, lanes):
            total = Var(-0.0, type.vector(lanes))
            for tap in loop(taps):
                at = tap * results + (index if along_axis else column)
                if along_axis:
                    weight = (weights.data + at).load(lanes, mask)
                    place = start + (positions.data + at).load(lanes, mask)
                else:
                    weight, place = weights.data[at], start + positions.data[at] * inner + index
                values = cast(place.load(lanes, mask), type)
                # An unused tap must not spread an infinity or a NaN.
                total.value = select(weight == 0, total.value, fma(values, weight, total.value))
            rounded = math.clamp(total.value + 0.5, 0, 255) if result == _BYTE else total.value
            (out.data + row * width + index).store(rounded, mask)


def _resample_axis(
    x: np.ndarray, dim: int, axis: Axis, dtype: DType, result: DType, transposed: bool
) -> np.ndarray:
    outer, inner = prod(x.shape[:dim]), prod(x.shape[dim + 1 :])
    size, repeats = axis.size if transposed else axis.new_size, inner if inner < _NARROW else 1
    out = empty((*x.shape[:dim], size, *x.shape[dim + 1 :]), result)
    if out.size:
        positions, weights = _taps(axis, dtype, transposed, repeats)
        flat = (each.reshape(outer, -1, inner // repeats) for each in (out, x))
        run = resample_kernel(x.dtype, result, weights.dtype, positions.dtype, repeats == inner)
        run(*flat, positions, weights)
    return out


def _changes(axis: Axis) -> bool:
    if axis.size != axis.new_size:
        return True
    # The other modes follow a scale factor even where it rounds to the same size.
    return not (axis.antialias or axis.mode == "linear" or _pace(axis, float) == 1)


def resample(
    x: np.ndarray, axes: Sequence[Axis], channels_last: bool, *, transposed: bool = False
) -> np.ndarray:
    """Resize the axes after the samples and channels, or apply the transpose of that."""
    dtype, first = x.dtype, 1 if channels_last else 2
    x = contiguous(np.moveaxis(x, 1, -1) if channels_last else x)
    steps = [(dim, axis) for dim, axis in enumerate(axes, first) if _changes(axis)]
    # The last axis needs gathers, so it has its turn while the data is smallest. Bytes are
    # rounded after each pass, which fixes their order.
    if dtype == _BYTE or (axes[0].new_size >= axes[0].size) != transposed:
        steps.reverse()
    for number, (dim, axis) in enumerate(steps, 1):
        result = dtype if dtype == _BYTE or number == len(steps) else compute_dtype(dtype)
        x = _resample_axis(x, dim, axis, dtype, result, transposed)
    x = x if steps else x.copy()
    return np.moveaxis(x, -1, 1) if channels_last else x
