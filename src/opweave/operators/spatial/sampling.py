"""Reading images and volumes at coordinates, where -1 and 1 are the edges of each axis."""

from __future__ import annotations

import itertools
from functools import partial, reduce
from math import prod
from operator import add, and_, mul
from typing import Any, NamedTuple

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import sampling as kernels
from opweave.operators.declare import Spec, composite, primitive
from opweave.operators.softmax import check_floating, widened
from opweave.operators.spatial.layout import by_samples

INTERPOLATIONS = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")
_SHARPNESS = -0.75


class _Tap(NamedTuple):
    """One neighbour along one axis, for each point."""

    offset: Tensor
    weight: Tensor
    inside: Tensor


def _confined(place: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    """Where `padding` moves coordinates that lie outside an axis."""
    if padding == "zeros":
        return place
    if padding == "reflection":
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        if span != 0:
            place = span - ((place - low).remainder(2 * span) - span).abs() + low
    return aten.where(place > 0, place, 0).masked_fill(place >= size - 1, size - 1)


def _cubic_weights(fraction: Tensor) -> list[Tensor]:
    def near(distance: Tensor) -> Tensor:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1

    rest = 1 - fraction
    far = _SHARPNESS * fraction * rest
    return [far * rest, near(fraction), near(rest), far * fraction]


def _taps(
    coordinate: Tensor, size: int, stride: int, mode: str, padding: str, align_corners: bool
) -> list[_Tap]:
    place = (coordinate + 1) * ((size - align_corners) / 2) - (0 if align_corners else 0.5)
    confined = partial(_confined, size=size, padding=padding, align_corners=align_corners)
    if mode == "bicubic":
        below = place.detach().floor()
        places = [confined(below + step) for step in range(-1, 3)]
        weights = _cubic_weights(place - below)
    elif mode == "bilinear":
        place = confined(place)
        below = place.detach().floor()
        fraction = place - below
        places, weights = [below, below + 1], [1 - fraction, fraction]
    else:
        nearest = confined(place).round()
        # One, with a gradient of zero for the grid.
        places, weights = [nearest.detach()], [nearest.nan_to_num().clamp(1, 1)]
    taps = []
    for position, weight in zip(places, weights, strict=True):
        inside = (position >= 0) & (position <= size - 1)
        taps.append(_Tap(aten.where(inside, position, 0).long() * stride, weight, inside))
    return taps


def _sampled(rank: int, input: Tensor, grid: Tensor, mode: int, padding: int, _: bool) -> Spec:
    check_floating(input._dtype)
    shape, points = input._shape, grid._shape
    if rank not in (2, 3) or (len(shape), len(points)) != (rank + 2, rank + 2):
        raise RuntimeError(
            f"expected a 4D or 5D input and a grid like it, not {list(shape)} and {list(points)}"
        )
    if points[0] != shape[0] or points[-1] != rank or grid._dtype is not input._dtype:
        raise RuntimeError(
            f"expected a {input._dtype} grid with {shape[0]} samples and {rank} coordinates, "
            f"but got {grid._dtype} of size {list(points)}"
        )
    if any(size == 0 for size in shape[2:]):
        raise RuntimeError(f"there is nothing to sample in an input of size {list(shape)}")
    if mode not in range(3 if rank == 2 else 2) or padding not in range(3):
        raise RuntimeError(f"no interpolation_mode={mode}, padding_mode={padding} in {rank + 2}D")
    return Spec((*shape[:2], *points[1:-1]), input._dtype)


def _sample(
    rank: int, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Any:
    shape = _sampled(rank, input, grid, mode, padding, align_corners).shape
    planes, points = widened(input).flatten(2), widened(grid).flatten(1, -2).unsqueeze(1)
    axes, stride = [], 1
    for coordinate, size in zip(points.unbind(-1), input._shape[:1:-1], strict=True):
        options = (INTERPOLATIONS[mode], PADDINGS[padding], align_corners)
        axes.append(_taps(coordinate, size, stride, *options))
        stride *= size
    # Whatever lies outside reads an extra position that holds zero.
    planes = aten.constant_pad_nd(planes, (0, 1))

    def term(corner: tuple[_Tap, ...]) -> Any:
        offsets, weights, insides = zip(*corner, strict=True)
        index = aten.where(reduce(and_, insides), reduce(add, offsets), stride)
        return planes.gather(2, index.expand(-1, input._shape[1], -1)) * reduce(mul, weights)

    total = reduce(add, map(term, itertools.product(*axes)))
    return aten._unsafe_view(total.to(input._dtype), shape)


_SIGNATURE = (
    "(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners)"
    " -> Tensor"
)


def _compiled(
    out: Spec, x: Array, grid: Array, mode: int, padding: int, align_corners: bool
) -> Any:
    fits = max(x.shape[2:]) <= kernels.LARGEST_AXIS and prod(x.shape[2:]) <= kernels.LARGEST_PLANE
    if INTERPOLATIONS[mode] != "bilinear" or PADDINGS[padding] == "reflection" or not fits:
        return NotImplemented
    return kernels.sample_linearly(x, grid, PADDINGS[padding] == "border", align_corners)


for _rank in (2, 3):
    _sampler = primitive(f"grid_sampler_{_rank}d{_SIGNATURE}")(partial(_sampled, _rank))
    _sampler.kernel(_compiled)
    _sampler.decomposition(partial(_sample, _rank))
    _sampler.batching(by_samples())


@composite(f"grid_sampler{_SIGNATURE}", out=False)
def grid_sampler(input: Tensor, *rest: Any) -> Any:
    return (aten.grid_sampler_3d if input.ndim == 5 else aten.grid_sampler_2d)(input, *rest)


@composite("affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor")
def affine_grid_generator(theta: Tensor, size: Shape, align_corners: bool) -> Any:
    rank = len(size) - 2
    check_floating(theta._dtype)
    if rank not in (2, 3) or theta._shape != (size[0], rank, rank + 1):
        raise RuntimeError(f"matrices of size {list(theta._shape)} do not suit size {list(size)}")
    *columns, grid = widened(theta).reshape(size[0], *(1,) * rank, rank, rank + 1).unbind(-1)
    for axis, (column, count) in enumerate(zip(columns, size[:1:-1], strict=True), 1):
        steps = aten.arange(count, dtype=grid._dtype, device=theta.device) * 2 - (count - 1)
        coordinates = steps / (count - 1 if align_corners and count > 1 else count)
        grid = grid + column * coordinates.view(count, *(1,) * axis)
    return grid.to(theta._dtype)
