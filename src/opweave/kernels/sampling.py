"""Linear interpolation of images and volumes at the points of a grid."""

from __future__ import annotations

import itertools
from math import prod

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import DType, contiguous, require_shape, rows_per_task
from opweave.native import (
    Value,
    array_arg,
    cast,
    current_target,
    first_lanes,
    i32,
    kernel,
    loop,
    math,
    parallel,
    require,
    select,
)

LARGEST_AXIS = 1 << 24  # float32 counts exactly up to here
LARGEST_PLANE = (1 << 31) - 1


def _neighbours(
    coordinate: Value, size: Value, border: bool, align_corners: bool
) -> list[tuple[Value, Value, Value]]:
    """The position, the weight and the presence of the element on either side."""
    extent = cast(size, coordinate.type)
    place = (coordinate + 1) * ((extent - align_corners) / 2) - (0 if align_corners else 0.5)
    if border:
        place = math.minimum(select(place > 0, place, 0), extent - 1)
    below = math.floor(place)
    sides = ((below, 1 - (place - below)), (below + 1, place - below))
    return [(cast(at, i32), weight, (at >= 0) & (at < extent)) for at, weight in sides]


@kernel
def sample_kernel(dtype: DType, rank: int, border: bool, align_corners: bool) -> None:
    """`run(out, x, grid)`, with the points of `out` and `grid` along one axis."""
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    x = array_arg("x", dtype, rank + 2, contiguous=True)
    grid = array_arg("grid", dtype, 3, contiguous=True)
    (samples, channels, points), lanes = out.shape, current_target().lanes(dtype)
    require_shape(x, samples, channels, *x.shape[2:])
    require_shape(grid, samples, points, rank)
    plane, blocks = prod(x.shape[2:]), (points + lanes - 1) // lanes
    for size in x.shape[2:]:
        require((size <= LARGEST_AXIS) & (plane <= LARGEST_PLANE), "the input is too large")
    for task in parallel(samples * blocks, rows_per_task(channels * lanes << rank)):
        sample, first = task // blocks, task % blocks * lanes
        mask, where = (
            first_lanes(points - first, lanes),
            grid.data + (sample * points + first) * rank,
        )
        axes = [
            _neighbours(
                (where + (rank - 1 - axis)).load(lanes, mask, 0, rank), size, border, align_corners
            )
            for axis, size in enumerate(x.shape[2:])
        ]
        corners = []
        for (offset, weight, inside), *others in itertools.product(*axes):
            for size, (at, share, present) in zip(x.shape[3:], others, strict=True):
                offset, weight, inside = (
                    offset * cast(size, i32) + at,
                    weight * share,
                    inside & present,
                )
            corners.append((offset, weight, inside & mask))
        for row in loop(sample * channels, (sample + 1) * channels):
            start = x.data + row * plane
            total = sum((start + at).load(lanes, on) * weight for at, weight, on in corners)
            (out.data + row * points + first).store(total, mask)


def sample_linearly(
    x: np.ndarray, grid: np.ndarray, border: bool, align_corners: bool
) -> np.ndarray:
    """`(samples, channels, points)`. Outside `x` are zeros, or else copies of its `border`."""
    rank, points = x.ndim - 2, prod(grid.shape[1:-1])
    out = empty((*x.shape[:2], points), x.dtype)
    flat = contiguous(grid).reshape(len(x), points, rank)
    sample_kernel(x.dtype, rank, border, align_corners)(out, contiguous(x), flat)
    return out
