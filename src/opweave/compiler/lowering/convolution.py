"""Convolutions: with packed weights and the channels last, or else as eager calls do them."""

from __future__ import annotations

from math import prod
from typing import Any

from opweave.compiler.ir import Launch, Ref
from opweave.compiler.lowering.rules import Prelude, Rule, zeros
from opweave.core import dtypes
from opweave.kernels.convolution import arrays, prepacked, prepacked_winograd
from opweave.kernels.convolution.dense import dense_convolution
from opweave.kernels.convolution.depthwise import depthwise_convolution
from opweave.kernels.convolution.direct import direct_convolution, suits_direct
from opweave.kernels.convolution.window import RANK, Axis, as_arguments
from opweave.kernels.convolution.winograd import winograd_convolution
from opweave.kernels.matmul.prepacked import packed_shape, panel_vectors
from opweave.operators.convolution import Sliding

_FEWEST_FILTERS = 8  # in a group: with fewer, most lanes of a vector along the filters are idle


def _sliding(out: Any, x: Any, weight: Any, options: Any) -> Sliding | None:
    """The options of a convolution that some kernel here can do."""
    if not all(type(each) is Ref and each.numel for each in (out, x, weight)):
        return None
    sliding = Sliding.of(len(x.shape) - 2, options)
    return (
        None if sliding.transposed or out.dtype not in (dtypes.float32, dtypes.float64) else sliding
    )


def _is_depthwise(out: Ref, x: Ref, sliding: Sliding) -> bool:
    return x.shape[1] == out.shape[1] == sliding.groups > 1


def packs_filters(out: Any, x: Any, weight: Any, bias: Any, *options: Any) -> bool:
    if (sliding := _sliding(out, x, weight, options)) is None or out.dtype is not dtypes.float32:
        return False
    is_fixed = weight.buffer.is_steady and (bias is None or (type(bias) is Ref and bias.is_fixed))
    is_wide = out.shape[1] >= _FEWEST_FILTERS * sliding.groups
    return is_fixed and not out.buffer.is_steady and (is_wide or _is_depthwise(out, x, sliding))


def _volumes(ref: Ref) -> Ref:
    """As (batch, three axes, channel)."""
    (batch, channels, *sizes), (apart, step, *strides) = ref.shape, ref.strides
    missing = RANK - len(sizes)
    return ref._replace(
        shape=(batch, *[1] * missing, *sizes, channels),
        strides=(apart, *[0] * missing, *strides, step if channels > 1 else 1),
    )


def with_three_axes(ref: Ref) -> Ref:
    missing = RANK + 2 - len(ref.shape)
    shape, strides = ((*each[:2], *[1] * missing, *each[2:]) for each in ref[2:4])
    return ref._replace(shape=shape, strides=strides)


def _plane(volumes: Ref) -> Ref:
    return volumes.permuted((0, 2, 3, 4))


def _with_adjacent_channels(before: Prelude, images: Ref) -> Ref:
    return images if images.strides[-1] == 1 else before.copied(images)


def _depthwise(
    before: Prelude, out: Ref, x: Ref, weight: Ref, bias: Ref | None, axes: list[Axis]
) -> Launch:
    by_tap = weight.permuted((*range(1, len(weight.shape)), 0))
    taps = before.contiguous(by_tap).viewed(weight.numel // out.shape[1], out.shape[1])
    bias = zeros(out.dtype, out.shape[1]) if bias is None else before.contiguous(bias)
    arguments = [_volumes(out), taps, bias, _with_adjacent_channels(before, _volumes(x))]
    kernel = depthwise_convolution(out.dtype.numpy)
    rest = [*as_arguments(axes), None]
    return Launch("convolution", kernel, [*arguments, *rest], [out], columns=out.shape[1])


def _packed(
    before: Prelude, out: Ref, x: Ref, weight: Ref, bias: Ref | None, axes: list[Axis], groups: int
) -> Launch:
    (batch, filters, *sizes), channels = out.shape, x.shape[1]
    shape = packed_shape(groups, weight.numel // filters, filters // groups)
    packed = before.prepared(shape, prepacked.pack_filters, weight, bias, groups)
    vectors, rows = panel_vectors(filters // groups), out.viewed(out.numel // filters, filters)
    arguments = [rows, _volumes(x), packed, *as_arguments(axes), None]
    kernel = prepacked.packed_convolution(vectors)
    direct = Launch("packed convolution", kernel, arguments, [out], columns=filters)
    if groups > 1 or [(axis.taps, axis.stride, axis.dilation) for axis in axes] != [(3, 1, 1)] * 2:
        return direct
    side = prepacked_winograd.choose_side(batch, sizes[0], sizes[1], channels, filters)
    if side is None:
        return direct
    shape = packed_shape((side + 2) ** 2, channels, filters)
    arguments = [
        _plane(_volumes(out)),
        _with_adjacent_channels(before, _plane(_volumes(x))),
        before.prepared(shape, prepacked_winograd.pack_terms, weight, side),
        packed,
        zeros(out.dtype, filters) if bias is None else before.contiguous(bias),
        *(axis.padding for axis in axes),
        None,
    ]
    kernel = prepacked_winograd.packed_winograd(vectors, side)
    return Launch("packed convolution", kernel, arguments, [out], columns=filters)


def in_place(
    before: Prelude, out: Ref, x: Ref, weight: Ref, bias: Ref | None, axes: list[Axis], groups: int
) -> Launch:
    (batch, filters, *sizes), dtype = out.shape, out.dtype.numpy
    x, weight = before.contiguous(x), before.contiguous(weight)
    bias = zeros(out.dtype, filters) if bias is None else before.contiguous(bias)
    shape, window = arrays.merged_axes(x.shape, axes)
    matrices = weight.viewed(groups, filters // groups, weight.numel // filters)
    planes = out.viewed(batch, filters, prod(sizes))
    arguments = [planes, matrices, bias, x.viewed(*shape), False, *window, None]
    direct = Launch("convolution", dense_convolution(dtype), arguments, [out], None, prod(sizes))
    if groups > 1 or not arrays.suits_winograd(out.shape, x.shape, dtype.itemsize, axes):
        if not suits_direct(out.shape, x.shape[1], axes, groups):
            return direct
        arguments = [*map(with_three_axes, (out, weight)), bias, with_three_axes(x)]
        arguments += [*as_arguments(axes), None]
        return Launch("convolution", direct_convolution(dtype), arguments, [out], None, prod(sizes))
    images = x.viewed(*x.shape[:2], 1, *x.shape[2:])
    arguments = [out, weight, bias, images, *arrays.winograd_window(axes)]
    return Launch("convolution", winograd_convolution(dtype), arguments, [out])


def _convolution(
    before: Prelude, out: Ref, x: Ref, weight: Ref, bias: Ref | None, *options: Any
) -> Launch | None:
    if (sliding := _sliding(out, x, weight, options)) is None:
        return None
    axes = list(map(Axis, out.shape[2:], weight.shape[2:], *sliding[:3]))
    channels_last = _volumes(out).is_contiguous
    if _is_depthwise(out, x, sliding):
        return _depthwise(before, out, x, weight, bias, axes) if channels_last else None
    if channels_last and packs_filters(out, x, weight, bias, *options):
        return _packed(before, out, x, weight, bias, axes, sliding.groups)
    if out.is_contiguous and x.shape[1] * out.shape[1] > 1:
        return in_place(before, out, x, weight, bias, axes, sliding.groups)
    return None


RULES: dict[str, Rule] = {"convolution": _convolution}
