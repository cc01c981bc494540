"""Convolutions."""

from __future__ import annotations

from math import prod
from typing import Any

from opweave.compiler.ir import Launch, Ref
from opweave.compiler.lowering.rules import Prelude, Rule, zeros
from opweave.core import dtypes
from opweave.kernels.convolution import arrays as convolutions
from opweave.kernels.convolution.dense import dense_convolution
from opweave.kernels.convolution.window import Axis
from opweave.kernels.convolution.winograd import winograd_convolution
from opweave.operators.convolution import Sliding


def _convolution(
    before: Prelude, out: Ref, x: Ref, weight: Ref, bias: Ref | None, *options: Any
) -> Launch | None:
    sliding, dtype = Sliding.of(len(x.shape) - 2, options), out.dtype.numpy
    (batch, filters, *sizes), groups = out.shape, sliding.groups
    if out.dtype not in (dtypes.float32, dtypes.float64) or not out.is_contiguous:
        return None
    if sliding.transposed or x.shape[1] == filters == groups:
        return None
    axes = list(map(Axis, sizes, weight.shape[2:], *sliding[:3]))
    x, weight = before.contiguous(x), before.contiguous(weight)
    bias = zeros(out.dtype, filters) if bias is None else before.contiguous(bias)
    shape, window = convolutions.merged_axes(x.shape, axes)
    matrices = weight.viewed(groups, filters // groups, weight.numel // filters)
    planes = out.viewed(batch, filters, prod(sizes))
    arguments = [planes, matrices, bias, x.viewed(*shape), False, *window, None]
    direct = Launch("convolution", dense_convolution(dtype), arguments, [out], None, prod(sizes))
    if groups > 1 or not convolutions.suits_winograd(out.shape, x.shape, dtype.itemsize, axes):
        return direct
    images = x.viewed(*x.shape[:2], 1, *x.shape[2:])
    arguments = [out, weight, bias, images, *convolutions.winograd_window(axes)]
    return Launch("convolution", winograd_convolution(dtype), arguments, [out], direct)


RULES: dict[str, Rule] = {
    "convolution": _convolution,
}
