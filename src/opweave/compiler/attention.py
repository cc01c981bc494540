"""Finds attention that is written out as products and a softmax, and calls the flash kernel."""

from __future__ import annotations

from math import inf
from typing import Any

from opweave.compiler.ir import Buffer, Call, Function, Ref, add_call
from opweave.compiler.lowering.attention import LiteralScale
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.kernels.attention.literal import LARGEST_SCALE

_PRODUCTS = ("bmm", "_broadcast_bmm")


def _with_heads(ref: Ref) -> Ref:
    return ref.expanded((1, *ref.shape)) if len(ref.shape) == 3 else ref


class _Matcher:
    def __init__(self, function: Function) -> None:
        self.uses = function.uses()
        self.makers: dict[Buffer, Call] = {
            call.results.buffer: call
            for call in function.body
            if isinstance(call.results, Ref) and getattr(call.target, "namespace", "") == "aten"
        }

    def maker(self, ref: Any, *names: str) -> Call | None:
        """The call that made `ref`, if it is one of those named and has no other reader."""
        call = self.makers.get(ref.buffer) if isinstance(ref, Ref) else None
        if call is None or call.name not in names or call.results != ref:
            return None
        is_known = all(isinstance(each, Ref) and each.numel for each in call.reads)
        return call if is_known and len(self.uses[ref.buffer]) == 1 else None

    def _unmasked(self, scores: Ref, body: list[Call]) -> tuple[Ref, Ref | None]:
        """The scores before a mask, and the mask as the flash kernel takes it."""
        if (call := self.maker(scores, "add")) and call.bound[2] == 1:
            for inner, mask in (call.bound[:2], call.bound[1::-1]):
                is_mask = isinstance(mask, Ref) and mask.dtype is scores.dtype
                if is_mask and self.maker(inner, "mul", "div", *_PRODUCTS):
                    return inner, mask
        elif (call := self.maker(scores, "masked_fill")) and call.bound[2] == -inf:
            inner, hidden, _ = call.bound
            return inner, add_call(body, aten.logical_not.default, hidden)
        return scores, None

    def _unscaled(self, scores: Ref) -> tuple[Ref, float]:
        if call := self.maker(scores, "mul", "div"):
            inner, factor = call.bound[:2]
            is_number = isinstance(factor, int | float) and len(call.bound) == 2
            if is_number and 1 / LARGEST_SCALE <= factor <= LARGEST_SCALE:
                return inner, factor if call.name == "mul" else 1 / factor
        return scores, 1.0

    def rewritten(self, last: Call) -> list[Call] | None:
        out, body = last.results, list[Call]()
        if last.name not in _PRODUCTS or not isinstance(out, Ref) or out.buffer not in self.makers:
            return None
        if last.is_steady:
            return None
        (weights, value), rank = last.bound, len(out.shape)
        softmax = self.maker(weights, "_softmax")
        if softmax is None or softmax.bound[1] not in (-1, rank - 1) or not out.numel:
            return None
        scores, mask = self._unmasked(softmax.bound[0], body)
        scores, scale = self._unscaled(scores)
        first = self.maker(scores, *_PRODUCTS)
        if first is None or scores.shape != weights.shape or not isinstance(value, Ref):
            return None
        operands = first.bound[0], first.bound[1].transposed(), value
        # The narrow floats would round the scores, which the flash kernel does not.
        if rank > 4 or out.dtype not in (dtypes.float32, dtypes.float64):
            return None
        if any(x.shape[:-2] != out.shape[:-2] or x.dtype is not out.dtype for x in operands):
            return None
        flash = aten._scaled_dot_product_flash_attention_for_cpu.default
        options = {"attn_mask": mask, "scale": LiteralScale(scale)}
        result, _ = add_call(body, flash, *map(_with_heads, operands), **options)
        result = result._replace(shape=result.shape[-rank:], strides=result.strides[-rank:])
        return [*body, Call(aten.clone.default, (result,), {}, out)]


def use_flash_attention(function: Function) -> None:
    matcher = _Matcher(function)
    function.body = [new for call in function.body for new in matcher.rewritten(call) or [call]]
    function.drop_dead_code()


def _unrepeated(heads: Ref, copies: dict[Buffer, Call]) -> Ref | None:
    """The keys or values of which `heads` is a copy with each head several times over."""
    call = copies.get(heads.buffer)
    if call is None or not (heads.is_contiguous and call.results.is_contiguous):
        return None
    source = call.args[0]
    if not isinstance(source, Ref) or len(source.shape) != 5 or source.strides[2]:
        return None
    batch, count, repeats, *matrix = source.shape
    if heads.shape != (batch, count * repeats, *matrix) or heads.dtype is not source.dtype:
        return None
    strides = source.strides[:2] + source.strides[3:]
    return source._replace(shape=(batch, count, *matrix), strides=strides)


def share_heads(function: Function) -> None:
    """Give the flash kernel grouped keys and values as they were before they were repeated."""
    copies: dict[Buffer, Call] = {}
    for position, call in enumerate(function.body):
        if not call.is_pure:
            copies.clear()  # it may write to one of them
        elif call.target is aten.clone.default and isinstance(call.results, Ref):
            copies[call.results.buffer] = call
        elif call.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            key, value = (isinstance(x, Ref) and _unrepeated(x, copies) for x in call.args[1:3])
            if key and value and key.shape[1] == value.shape[1]:
                args = (call.args[0], key, value, *call.args[3:])
                function.body[position] = Call(call.target, args, call.kwargs, call.results)
