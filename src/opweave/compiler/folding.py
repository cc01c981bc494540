"""Rewrites the products and convolutions whose weights will be packed.

Each product becomes `linear`. One without a bias takes a shift that follows it as its bias. Scales
stay in the epilogue: in a weight, a zero, huge or tiny one would change more than rounding.
"""

from __future__ import annotations

from typing import Any

from opweave.compiler.ir import Call, Function, Ref, add_steady_call
from opweave.compiler.lowering.convolution import packs_filters
from opweave.compiler.lowering.products import packs_weight
from opweave.core.dispatch.namespaces import aten

_SHIFTS = aten.add.Tensor, aten.sub.Tensor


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


def _shift_by_channel(step: Any, x: Ref, axis: int) -> Ref | None:
    """What `step` adds to `x` or subtracts from it, if that is fixed for each channel."""
    if step is None or step.target not in _SHIFTS or step.results[1:4] != x[1:4]:
        return None
    first, other, alpha = step.bound
    if other == x and step.name == "add":
        first, other = other, first
    if first != x or type(other) is not Ref or not other.is_fixed or other.dtype is not x.dtype:
        return None
    strides = other.expanded(x.shape).strides
    if alpha != 1 or any(strides[:axis] + strides[axis + 1 :]):
        return None
    return other._replace(shape=(x.shape[axis],), strides=(strides[axis],))


def _with_bias(call: Call, axis: int, uses: Any, absorbed: set[Call]) -> list[Call]:
    out, (x, weight, bias, *options) = call.results, call.bound
    if bias is not None or len(readers := uses[out.buffer]) != 1:
        return [call]
    step = readers[0][0]
    if (shift := _shift_by_channel(step, out, axis)) is None:
        return [call]
    absorbed.add(step)
    body: list[Call] = []
    bias = shift if step.name == "add" else add_steady_call(body, aten.neg.default, shift)
    return [*body, Call(call.target, (x, weight, bias, *options), {}, step.results)]


def fold_into_weights(function: Function) -> None:
    # Steady calls need no other, so they can all come first.
    function.body = sorted(map(_as_linear, function.body), key=lambda call: not call.is_steady)
    uses, absorbed, body = function.uses(), set[Call](), list[Call]()
    for call in function.body:
        if call not in absorbed:
            axis = None if call.is_steady else _channel_axis(call)
            body += [call] if axis is None else _with_bias(call, axis, uses, absorbed)
    function.body = body
