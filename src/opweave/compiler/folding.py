"""Rewrites the products and convolutions whose weights will be packed.

Each product becomes `linear`. Batch norm, and any other scale or shift for each channel that
follows, goes into the weight and the bias.
"""

from __future__ import annotations

from math import isfinite
from typing import Any

import numpy as np

from opweave.compiler.ir import Call, Function, Ref, add_steady_call
from opweave.compiler.lowering.convolution import packs_filters
from opweave.compiler.lowering.products import packs_weight
from opweave.compiler.lowering.rules import constant
from opweave.core.dispatch.namespaces import aten

_AFFINE = {"add": aten.add, "sub": aten.sub, "mul": aten.mul, "div": aten.div}


def _as_linear(call: Call) -> Call:
    if call.target is aten.mm.default:
        bias, (x, weight) = None, call.bound
    elif call.target is aten.addmm.default and call.bound[3:] == [1, 1]:
        bias, x, weight = call.bound[:3]
    else:
        return call
    if type(weight) is Ref and packs_weight(call.results, x, weight.transposed(), bias):
        return Call(aten.linear.default, (x, weight.transposed(), bias), {}, call.results)
    return call


def _channel_axis(call: Call) -> int | None:
    if call.target is aten.linear.default and packs_weight(call.results, *call.bound):
        return len(call.results.shape) - 1
    if call.target is aten.convolution.default and packs_filters(call.results, *call.bound):
        return 1
    return None


def _by_channel(step: Any, x: Ref, axis: int) -> Ref | float | None:
    """What `step` adds to `x` or multiplies it by, if that is fixed for each channel."""
    if step is None or not step.is_builtin or step.name not in _AFFINE or not step.is_pure:
        return None
    first, other, *rest = step.bound
    if other == x and step.name in ("add", "mul"):
        first, other = other, first
    if first != x or rest != [1] * len(rest) or step.results[1:4] != x[1:4]:
        return None
    if type(other) in (int, float):
        return float(other) if isfinite(other) and 2**-20 < abs(other) < 2**20 else None
    if type(other) is not Ref or not other.is_fixed or other.dtype is not x.dtype:
        return None
    strides = other.expanded(x.shape).strides
    if any(strides[:axis] + strides[axis + 1 :]):
        return None
    return other._replace(shape=(x.shape[axis],), strides=(strides[axis],))


def _folded(call: Call, axis: int, uses: Any, absorbed: set[Call]) -> list[Call]:
    body: list[Call] = []
    out, (x, weight, bias, *options) = call.results, call.bound
    channels, scale = out.shape[axis], None
    while len(readers := uses[out.buffer]) == 1:
        step = readers[0][0]
        if (factor := _by_channel(step, out, axis)) is None:
            break
        op = _AFFINE[step.name].Tensor
        if step.name in ("mul", "div"):
            scale = scale or constant(np.ones(channels, out.dtype.numpy))
            scale = add_steady_call(body, op, scale, factor)
        if bias is not None or step.name in ("add", "sub"):
            bias = bias or constant(np.zeros(channels, out.dtype.numpy))
            bias = add_steady_call(body, op, bias, factor)
        absorbed.add(step)
        out = step.results
    if scale is not None:
        column = scale.viewed(channels, *[1] * (len(weight.shape) - 1))
        weight = add_steady_call(body, aten.mul.Tensor, weight, column)
    return [*body, Call(call.target, (x, weight, bias, *options), {}, out)]


def fold_into_weights(function: Function) -> None:
    # Steady calls need no other, so they can all come first.
    function.body = sorted(map(_as_linear, function.body), key=lambda call: not call.is_steady)
    uses, absorbed, body = function.uses(), set[Call](), list[Call]()
    for call in function.body:
        if call not in absorbed:
            axis = None if call.is_steady else _channel_axis(call)
            body += [call] if axis is None else _folded(call, axis, uses, absorbed)
    function.body = body
