"""Chooses where results lie: channels last around convolutions, and sibling projections together.

A result that has moved is read where it now is. Only a reader that can't follow, such as the
caller, gets a copy in the layout that eager mode would have given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.compiler.ir import (
    Buffer,
    Call,
    Function,
    Ref,
    add_steady_call,
    same_layout,
    substitute,
)
from opweave.compiler.lowering.convolution import packs_filters
from opweave.compiler.lowering.products import packs_weight
from opweave.compiler.lowering.rules import zeros
from opweave.compiler.lowering.spatial import RULES as SPATIAL
from opweave.core.dispatch.namespaces import aten
from opweave.operators.declare.pointwise import Pointwise

Uses = dict[Buffer, list[tuple[Any, Any]]]

_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def translated(ref: Ref, old: Ref, new: Ref) -> Ref | None:
    """What `ref` shows of `old`, which fills its buffer, as a window on those values in `new`."""
    if ref == old:
        return new
    if ref.dtype is not old.dtype or ref.offset % ref.dtype.itemsize:
        return None
    axes: list[list[int]] = []  # size and new stride, innermost first
    for _, size, stride in sorted(zip(old.strides, old.shape, new.strides, strict=True)):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, stride])
    reach = [0] * len(axes)

    def moved(distance: int, times: int) -> int:
        total = 0
        for place, (size, stride) in enumerate(axes):
            distance, steps = divmod(distance, size)
            reach[place] += steps * times
            total += steps * stride
        return total

    start = moved(ref.offset // ref.dtype.itemsize, 1)
    strides = tuple([moved(step, size - 1) for size, step in zip(*ref[2:4], strict=True)])
    if any(last >= size for last, (size, _) in zip(reach, axes, strict=True)):
        return None  # a dimension runs over the end of an axis
    return new._replace(shape=ref.shape, strides=strides).moved(start)


def _ordered(ref: Ref, order: Sequence[int]) -> Ref:
    """A new tensor like `ref`, whose dimensions lie in `order`, the outermost first."""
    fresh = Ref.fresh(ref.dtype, ref.permuted(order).shape)
    return fresh.permuted(sorted(range(len(order)), key=order.__getitem__))


def _is_pointwise(call: Any) -> bool:
    return isinstance(getattr(getattr(call, "target", None), "declaration", None), Pointwise)


def _siblings(function: Function, uses: Uses) -> dict[Call, list[Call]]:
    """Packed projections of one input, by the first of them. None would have had an epilogue."""
    groups: dict[Any, list[Call]] = {}
    era = 0  # an impure call may write to the input
    for call in function.body:
        era += not call.is_pure
        out = call.results
        if call.target is aten.linear.default and packs_weight(out, *call.bound):
            readers = uses[out.buffer]
            is_finished = all(
                _is_pointwise(item) and ref[2:] == readers[0][1][2:] for item, ref in readers
            )
            if not is_finished and all(item is not None for item, _ in readers):
                groups.setdefault((era, call.bound[0]), []).append(call)
    return {calls[0]: calls for calls in groups.values() if len(calls) > 1}


class _Mover:
    def __init__(self, function: Function) -> None:
        self.uses = function.uses()
        self.is_pure = all(call.is_pure for call in function.body)
        self.body: list[Call] = []
        self.dropped: set[Call] = set()
        self.moves: dict[Buffer, tuple[Ref, Ref]] = {}

    def original(self, value: Any) -> Any:
        if type(value) is Ref and value.buffer in self.moves:
            old, new = self.moves.pop(value.buffer)
            self.body.append(Call(aten.clone.default, (new,), {}, old))
        return value

    def followed(self, value: Any) -> Any:
        move = self.moves.get(value.buffer) if type(value) is Ref else None
        return (move and translated(value, *move)) or self.original(value)

    def merge(self, calls: list[Call]) -> None:
        first, weights = calls[0].results, [call.bound[1] for call in calls]
        self.dropped.update(calls)
        biases = [call.bound[2] for call in calls]
        weight, bias = add_steady_call(self.body, aten.cat.default, weights), None
        if any(biases):
            given = [b or zeros(w.dtype, w.shape[0]) for b, w in zip(biases, weights, strict=True)]
            bias = add_steady_call(self.body, aten.cat.default, given)
        x, left = self.followed(calls[0].bound[0]), 0
        out = Ref.fresh(first.dtype, (*first.shape[:-1], weight.shape[0]))
        self.body.append(Call(aten.linear.default, (x, weight, bias), {}, out))
        for old in (call.results for call in calls):
            self.moves[old.buffer] = old, out._replace(shape=old.shape).moved(left)
            left += old.shape[-1]

    def _order(self, call: Call, out: Ref, operands: list[Ref]) -> Sequence[int] | None:
        """The order for the dimensions of a call's result, given its operands that have moved."""
        rank = len(out.shape)
        if call.target is aten.convolution.default:
            return (0, *range(2, rank), 1) if packs_filters(out, *call.bound) else None
        name = call.target.name().removeprefix("aten::")
        keeps_order = name in SPATIAL or name in ("cat", "_to_copy", "constant_pad_nd")
        for ref in operands:
            is_whole = ref.shape == out.shape and all(
                s or n == 1 for n, s in zip(*ref[2:4], strict=True)
            )
            if (keeps_order and len(ref.shape) == rank) or (is_whole and _is_pointwise(call)):
                return sorted(range(rank), key=lambda dim: (ref.shape[dim] > 1, -ref.strides[dim]))
        return None

    def _spares_copy(self, call: Call) -> bool:
        """Drop an empty padding, and a copy for attention, which takes rows wherever they lie."""
        out, source = call.results, call.args[0]
        if type(out) is not Ref or type(source) is not Ref or not (out.numel and out.fills_buffer):
            return False
        if call.target is aten.constant_pad_nd.default and not any(call.bound[1]):
            self.moves[out.buffer] = out, self.followed(source)
            return True
        if call.target is not aten.clone.default:
            return False
        readers = (getattr(item, "target", None) for item, _ in self.uses[out.buffer])
        if source.strides[-1:] != (1,) or any(each is not _ATTENTION for each in readers):
            return False
        self.moves[out.buffer] = out, self.followed(source)
        return True

    def _writing_to_copy(self, call: Call) -> Call:
        """Attention that puts its result straight where its only reader would copy that."""
        out, *others = call.results
        readers = self.uses.get(out.buffer, [])
        if [getattr(item, "target", None) for item, _ in readers] != [aten.clone.default]:
            return call
        reader, shown = readers[0]
        new = out.numel and shown.fills_buffer and translated(out, shown, reader.results)
        if not new or new.strides[-1] != 1:
            return call
        self.dropped.add(reader)
        return Call(call.target, call.args, call.kwargs, (new, *others))

    def add(self, call: Call) -> None:
        if self.is_pure and call.args and not call.is_steady:
            if self._spares_copy(call):
                return
            if call.target is _ATTENTION and type(call.results[0]) is Ref:
                call = self._writing_to_copy(call)
        moved = [each for each in call.reads if type(each) is Ref and each.buffer in self.moves]
        if not call.takes_any_layout or call.is_steady:
            substitute(moved, self.original)
        elif moved or call.target is aten.convolution.default:
            args, kwargs = substitute((call.args, call.kwargs), self.followed)
            call = Call(call.target, args, kwargs, call.results)
            out = call.writes[0] if call.writes else None
            if type(out) is Ref and out.numel and out.fills_buffer:
                order = self._order(call, out, [self.followed(each) for each in moved])
                new = out if order is None else _ordered(out, order)
                if not same_layout(out.shape, out.strides, new.strides):
                    self.moves[out.buffer] = out, new
                    results = new if call.results is out else (new, *call.results[1:])
                    call = Call(call.target, args, kwargs, results)
        self.body.append(call)


def choose_layouts(function: Function) -> None:
    mover = _Mover(function)
    siblings = _siblings(function, mover.uses)
    for call in function.body:
        if call in siblings:
            mover.merge(siblings[call])
        elif call not in mover.dropped:
            mover.add(call)
    substitute(function.outputs, mover.original)
    function.body = mover.body
