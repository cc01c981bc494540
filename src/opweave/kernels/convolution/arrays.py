"""The entry points: each puts its arrays in the layouts that a kernel reads, and picks it.

Arrays are shaped as PyTorch's tensors are, have any strides and are not empty. They share a dtype,
float32 or float64. `out` is dense, with its channels first or last, and shares no memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd, prod

import numpy as np
from numpy import ndarray

from opweave.kernels.convolution.dense import dense_convolution, dense_weight_gradient
from opweave.kernels.convolution.depthwise import depthwise_convolution, depthwise_weight_gradient
from opweave.kernels.convolution.direct import (
    direct_convolution,
    direct_weight_gradient,
    suits_direct,
)
from opweave.kernels.convolution.planar import planar_convolution
from opweave.kernels.convolution.window import RANK, Axis, as_arguments
from opweave.kernels.convolution.winograd import winograd_convolution
from opweave.kernels.elementwise import copy
from opweave.kernels.matmul import matmul
from opweave.kernels.memory import empty

Sizes = Sequence[int]

_FEWEST_DEPTHWISE_CHANNELS = 4  # with fewer, most lanes of a vector along the channels are idle


def _dense(array: ndarray) -> ndarray:
    if array.flags.c_contiguous:
        return array
    result = empty(array.shape, array.dtype)
    copy(result, array)
    return result


def _channels_last(array: ndarray) -> ndarray:
    return array.transpose(0, *range(2, array.ndim), 1)


def _channels_first(array: ndarray) -> ndarray:
    return array.transpose(0, -1, *range(1, array.ndim - 1))


def _is_depthwise(images: ndarray, results: ndarray, groups: int) -> bool:
    return images.shape[1] == results.shape[1] == groups >= _FEWEST_DEPTHWISE_CHANNELS


def _for_depthwise(array: ndarray) -> ndarray:
    """A view that is (batch, three axes, channel)."""
    return _channels_last(array)[:, *[None] * (RANK + 2 - array.ndim)]


def merged_axes(shape: Sizes, axes: Sequence[Axis]) -> tuple[tuple[int, ...], list[int]]:
    """The images' shape with three axes, and the window. Axes merge if they can, for long lines."""
    axes, sizes = list(axes), list(shape[2:])
    while len(axes) > 1 and axes[-1][:4] == (sizes[-1], 1, 1, 0):
        line, (outputs, taps, stride, padding, dilation) = sizes[-1], axes[-2]
        if stride != 1 and line != 1:
            break
        axes[-2:] = [Axis(outputs * line, taps, stride, padding * line, dilation * line)]
        sizes[-2:] = [sizes[-2] * line]
    return (*shape[:2], *[1] * (RANK - len(sizes)), *sizes), as_arguments(axes)


def _for_dense(images: ndarray, axes: Sequence[Axis]) -> tuple[ndarray, list[int]]:
    shape, window = merged_axes(images.shape, axes)
    return _dense(images).reshape(shape), window


def _as_matrices(weight: ndarray, groups: int) -> tuple[ndarray, bool]:
    """One matrix for each group, and whether taps come before channels in its rows."""
    taps_first = not weight.flags.c_contiguous and weight.strides[1] == weight.itemsize
    ordered = _dense(_channels_last(weight) if taps_first else weight)
    return ordered.reshape(groups, len(weight) // groups, -1), taps_first


def _planes(array: ndarray) -> ndarray:
    return array.reshape(*array.shape[:2], -1)


def _volumes(array: ndarray) -> ndarray:
    return array[:, :, *[None] * (RANK + 2 - array.ndim)]


def _is_pointwise(images: ndarray, axes: Sequence[Axis]) -> bool:
    return all(axis.taps == 1 and axis.padding == 0 for axis in axes) and all(
        (axis.outputs - 1) * axis.stride < size
        for axis, size in zip(axes, images.shape[2:], strict=True)
    )


def reversed_axis(axis: Axis) -> Axis:
    """The same window, for taps in the opposite order."""
    return Axis(*axis[:3], axis.padding - (axis.taps - 1) * axis.dilation, -axis.dilation)


def _forwards(weight: ndarray, axes: Sequence[Axis]) -> tuple[ndarray, list[Axis]]:
    """The same window with positive dilations."""
    order = (slice(None, None, -1 if axis.dilation < 0 else 1) for axis in axes)
    return weight[:, :, *order], [reversed_axis(a) if a.dilation < 0 else a for a in axes]


def _suits_planar(images: ndarray, axes: Sequence[Axis]) -> bool:
    """Whether an image of depthwise convolution is best read as planes."""
    has_few = images.shape[1] < _FEWEST_DEPTHWISE_CHANNELS
    return (
        len(axes) <= 2
        and all(axis.stride <= 2 and abs(axis.dilation) <= 2 for axis in axes)
        and (has_few or (images.strides[1] != images.itemsize and axes[-1].outputs > 4))
    )


def suits_winograd(out: Sizes, images: Sizes, itemsize: int, axes: Sequence[Axis]) -> bool:
    """Whether there is enough work to repay the transforms of the weight and the images."""
    return (
        len(axes) == 2
        and all((axis.taps, axis.stride, abs(axis.dilation)) == (3, 1, 1) for axis in axes)
        and itemsize == 4
        and all(32 <= shape[1] <= 1024 for shape in (out, images))
        and min(out[2:]) >= 6
        and prod(out) // out[1] >= 192
    )


def winograd_window(axes: Sequence[Axis]) -> list[int]:
    return as_arguments([Axis((axis.outputs + 1) // 2, 4, 2, axis.padding) for axis in axes])


@contextmanager
def _written_via(out: ndarray, fits: bool) -> Iterator[ndarray]:
    """`out` if a kernel can write to it, or else a contiguous array that is then copied to it."""
    written = out if fits else empty(out.shape, out.dtype)
    yield written
    if not fits:
        copy(out, written)


def _by_planes(
    out: ndarray, images: ndarray, weight: ndarray, bias: ndarray, axes: Sequence[Axis]
) -> None:
    weight, axes = _forwards(weight, axes)
    taps, run = weight.reshape(len(weight), -1), planar_convolution(out.dtype, axes[-1].stride)
    with _written_via(out, out.flags.c_contiguous) as written:
        planes = (each if each.ndim == 4 else each[:, :, None] for each in (written, images))
        run(next(planes), taps, bias, next(planes), *as_arguments(axes))


def _by_winograd(
    out: ndarray, images: ndarray, weight: ndarray, bias: ndarray, axes: Sequence[Axis]
) -> None:
    weight, axes = _forwards(weight, axes)
    weight = weight if weight.strides[1] == weight.itemsize else _dense(weight)
    source, window = _dense(images)[:, :, None], winograd_window(axes)
    winograd_convolution(out.dtype)(out, weight, _dense(bias), source, *window)


def _convolve(
    out: ndarray, images: ndarray, weight: ndarray, bias: ndarray, axes: Sequence[Axis], groups: int
) -> None:
    """Here `out` may have any strides."""
    dtype, is_last = out.dtype, _channels_last(out).flags.c_contiguous
    if groups == 1 and suits_winograd(out.shape, images.shape, dtype.itemsize, axes):
        _by_winograd(out, images, weight, bias, axes)
    elif out.strides[1] != out.itemsize and suits_direct(out.shape, images.shape[1], axes, groups):
        operands = _volumes(out), _volumes(weight), bias, _volumes(images)
        direct_convolution(dtype)(*operands, *as_arguments(axes), None)
    elif images.shape[1] == out.shape[1] == groups and _suits_planar(images, axes):
        _by_planes(out, images, weight, bias, axes)
    elif _is_depthwise(images, out, groups):
        taps, source = _dense(weight.reshape(groups, -1).T), _dense(_for_depthwise(images))
        with _written_via(_for_depthwise(out), out.strides[1] == out.itemsize) as written:
            run = depthwise_convolution(dtype)
            run(written, taps, _dense(bias), source, *as_arguments(axes), None)
    elif is_last and groups == 1 and _is_pointwise(images, axes):
        used = images[:, :, *(slice(0, a.outputs * a.stride, a.stride) for a in axes)]
        rows = _dense(_channels_last(used)).reshape(-1, images.shape[1])
        results = _channels_last(out).reshape(len(rows), -1)
        matmul(rows, weight.reshape(weight.shape[:2]).T, bias, results)
    else:
        matrices, taps_first = _as_matrices(weight, groups)
        source, window = _for_dense(images, axes)
        with _written_via(out, is_last or out.flags.c_contiguous) as written:
            run = dense_convolution(dtype)
            run(_planes(written), matrices, bias, source, taps_first, *window, None)


def _axes(results: ndarray, weight: ndarray, *geometry: Sizes) -> list[Axis]:
    return list(map(Axis, results.shape[2:], weight.shape[2:], *geometry))


def convolve(
    out: ndarray,
    images: ndarray,
    weight: ndarray,
    bias: ndarray | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> None:
    """Fill `out` with a convolution. The result does not depend on the number of threads."""
    bias = np.zeros(len(weight), out.dtype) if bias is None else bias
    _convolve(out, images, weight, bias, _axes(out, weight, stride, padding, dilation), groups)


def phases_of(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    """Split an axis of a transposed convolution into ordinary ones that multiply no zeros.

    Outputs that are a stride apart use the same taps. Gives those outputs, taps and their window.
    """
    outputs, taps, stride, padding, dilation = axis
    period = stride // gcd(stride, dilation)
    for tap in range(min(period, taps)):
        shift, first = divmod(tap * dilation - padding, stride)
        if first < outputs:
            counts = (outputs - first + stride - 1) // stride, len(range(tap, taps, period))
            window = Axis(*counts, 1, shift, -dilation * period // stride)
            yield slice(first, None, stride), slice(tap, None, period), window


def convolve_transposed(
    out: ndarray,
    images: ndarray,
    weight: ndarray,
    bias: ndarray | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> None:
    """Fill `out` with a transposed convolution, which is also the gradient of an input."""
    bias = np.zeros(out.shape[1], out.dtype) if bias is None else bias
    phases = [list(phases_of(axis)) for axis in _axes(out, weight, stride, padding, dilation)]
    if prod(sum(part[2].outputs for part in parts) for parts in phases) < prod(out.shape[2:]):
        _channels_last(out)[...] = bias  # no tap reaches some outputs
    if not _is_depthwise(images, out, groups):
        images = _dense(images)  # once for all the phases
    by_group = weight.reshape(groups, -1, *weight.shape[1:])
    filters = _dense(by_group.transpose(0, *range(2, by_group.ndim), 1))
    weight = _channels_first(filters.reshape(-1, *filters.shape[2:]))
    for phase in itertools.product(*phases):
        outputs, taps, axes = zip(*phase, strict=True)
        _convolve(out[:, :, *outputs], images, weight[:, :, *taps], bias, axes, groups)


def weight_gradient(
    out: ndarray,
    grad: ndarray,
    images: ndarray,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> None:
    """Fill `out` with the gradient of the weight, given that of the convolution's result."""
    axes, dtype = _axes(grad, out, stride, padding, dilation), out.dtype
    if _is_depthwise(images, grad, groups):
        sums = np.zeros((out.size // groups, groups), dtype)
        operands = (_dense(_for_depthwise(each)) for each in (grad, images))
        depthwise_weight_gradient(dtype)(sums, *operands, *as_arguments(axes))
        copy(out, sums.T.reshape(out.shape))
        return
    if out.flags.c_contiguous and suits_direct(grad.shape, images.shape[1], axes, groups):
        direct_weight_gradient(dtype)(*map(_volumes, (out, grad, images)), *as_arguments(axes))
        return
    matrices, taps_first = _as_matrices(out, groups)
    planes = _planes(grad if _channels_last(grad).flags.c_contiguous else _dense(grad))
    source, window = _for_dense(images, axes)
    dense_weight_gradient(dtype)(matrices, planes, source, taps_first, *window)
