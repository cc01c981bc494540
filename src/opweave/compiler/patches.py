"""Reads each scatter as a copy and a small write to that copy, and makes the write least.

A write through several views becomes one write to the base. A sum with a gradient that is zero
outside a window becomes a write to that window of the other term.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import copysign
from typing import Any

import numpy as np

from opweave.compiler.ir import Buffer, Call, Function, Ref, add_call, buffer_of, same_layout, span
from opweave.compiler.layouts import translated
from opweave.compiler.varying import as_planned, as_symbolic
from opweave.core.dispatch.namespaces import aten

_VIEWS = {"select_scatter": "select", "slice_scatter": "slice", "diagonal_scatter": "diagonal"}
_INDEXED = {"index_put": "default", "scatter": "src", "scatter_add": "default"}
# Where each has its value. They read no tensor's elements.
_FILLS = {"full": 1, "full_like": 1, "fill": 1, "new_full": 2}
_MOST_SIGNED = 64
# A sum with a larger window, such as a half, is better off fused with its neighbours.
_LEAST_SPARSITY = 4


@dataclass(eq=False)
class Patch:
    """`out`, which fills its buffer, is `base` after `write`, a call in place on a window of it.

    It `is_copy` if eager mode would not have written to `base` itself.
    """

    out: Ref
    base: Ref
    write: Call | None = None
    is_copy: bool = False

    @property
    def operands(self) -> list[Any]:
        return self.write.reads[1:] if self.write else []

    @property
    def reads(self) -> list[Ref]:
        return [self.base, *self.operands]

    @property
    def writes(self) -> list[Ref]:
        return [self.out]


def is_fill(call: Call) -> bool:
    return call.is_builtin and call.name in _FILLS and len(call.reads) <= 1


def _write(op: Any, window: Ref, *args: Any) -> Call:
    return Call(op, (window, *args), {}, window)


def _adds(write: Call) -> bool:
    return write.name == "scatter_add_" or (write.name == "index_put_" and write.bound[3])


def are_alike(first: Ref, second: Ref) -> bool:
    """Whether they show the same places of their buffers."""
    return (
        first[1:3] == second[1:3]
        and first.offset == second.offset
        and same_layout(first.shape, first.strides, second.strides)
    )


def _carried(window: Ref, old: Ref, new: Ref) -> Ref | None:
    """`translated`, which for equal layouts asks nothing about sizes."""
    if are_alike(old, new):
        return window._replace(buffer=new.buffer)
    return translated(window, old, new)


def _is_distinct(window: Ref) -> bool:
    """Whether it provably shows no element twice."""
    reach = 0
    for stride, size in sorted(zip(window.strides, window.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


class _Finder:
    def __init__(self, function: Function) -> None:
        self.body: list[Any] = []
        # An opaque operator may write to these, so nothing is known about their values.
        self.changing = {
            buffer_of(each) for call in function.body if not call.is_builtin for each in call.reads
        }
        self.at_start: set[Buffer] = set()  # those that begin where their storage does
        self.originals: dict[Buffer, Buffer] = {}  # of exact copies, which share what is known
        self.patches: dict[Buffer, Patch] = {}
        self.zeros: dict[Buffer, bool] = {}
        # Adding 0 changes only -0, which these buffers have nowhere but in their windows here.
        self.signed: dict[Buffer, tuple[Ref, ...]] = {}

    def original(self, ref: Ref) -> Buffer:
        return self.originals.get(ref.buffer, ref.buffer)

    def is_zero(self, ref: Ref) -> bool:
        buffer = self.original(ref)
        if buffer not in self.zeros and buffer.constant is not None:
            self.zeros[buffer] = not np.frombuffer(buffer.constant._array.tobytes(), np.uint8).any()
        return self.zeros.get(buffer, False)

    def are_equal(self, first: Ref | None, second: Ref | None) -> bool:
        if first is None or second is None:
            return False
        is_same = self.original(first) is self.original(second) and are_alike(first, second)
        return is_same or (self.is_zero(first) and self.is_zero(second))

    def signed_windows(self, ref: Ref, like: Ref) -> tuple[Ref, ...] | None:
        """Where `ref` may have -0, as windows on `like`. None means anywhere."""
        windows = () if self.is_zero(ref) else self.signed.get(self.original(ref))
        if windows is None or not windows:
            return windows
        if not ref.fills_buffer:
            return None
        carried = [_carried(each, ref, like) for each in windows]
        return tuple(filter(None, carried)) if all(carried) else None

    def behind(self, ref: Ref, like: Ref) -> tuple[Ref, Ref, Call | None] | None:
        """If `ref` shows all of a patch: its base, then its result and write moved onto `like`."""
        patch = self.patches.get(self.original(ref))
        if patch is None or ref.dtype is not patch.out.dtype or not ref.fills_buffer:
            return None
        if (out := _carried(patch.out, ref, like)) is None:
            return None
        if patch.write is None:
            return patch.base, out, None
        window = _carried(patch.write.results, ref, like)
        return window and (
            patch.base,
            out,
            _write(patch.write.target, window, *patch.write.args[1:]),
        )

    def stored(self, out: Ref, base: Ref, window: Ref, part: Ref) -> Patch:
        """`base` with `part` in a window, leaving out as much of `part` as is there already."""
        if part.dtype is out.dtype:
            if not window.numel or self.are_equal(part, _carried(window, out, base)):
                return Patch(out, base)
            if window.numel == out.numel:
                return Patch(window, part, is_copy=True)
            if (inner := self.behind(part, window)) is not None:
                inner_base, place, write = inner
                if self.are_equal(inner_base, _carried(place, out, base)):
                    return Patch(out, base, write)
        return Patch(out, base, _write(aten.copy_.default, window, part))

    def strided_window(self, out: Ref, base: Ref, *where: Any) -> Ref | None:
        shape, strides, offset = where
        constant = base.buffer.constant
        is_at_start = base.buffer in self.at_start if constant is None else not constant._offset
        if not (is_at_start and are_alike(base, out) and base.fills_buffer):
            return None
        window = out._replace(shape=shape, strides=strides).moved(offset or 0)
        is_inside = (offset or 0) + span(shape, strides) <= out.numel
        return window if is_inside and _is_distinct(window) else None

    def scatter(self, call: Call, out: Ref) -> Patch | None:
        name, (base, *rest) = call.name, call.bound
        if name in _VIEWS:
            shown = getattr(aten, _VIEWS[name])(out.stand_in(), *map(as_symbolic, rest[1:]))
            window = Ref.like(shown)._replace(buffer=out.buffer).moved(as_planned(shown._offset))
            return self.stored(out, base, window, rest[0])
        if name == "as_strided_scatter":
            strided = self.strided_window(out, base, *rest[1:])
            return strided and self.stored(out, base, strided, rest[0])
        if _INDEXED.get(name) == call.target._overloadname:
            op = getattr(getattr(aten, f"{name}_"), _INDEXED[name])
            return Patch(out, base, _write(op, out, *rest))
        if name in ("clone", "copy"):
            source = base if name == "clone" else rest[0]
            return Patch(out, source, is_copy=True) if source[1:3] == out[1:3] else None
        return None

    def sum(self, out: Ref, dense: Ref, sparse: Ref) -> Patch | None:
        """`dense + sparse`, if the second is zero outside what one write changed."""
        found, signed = self.behind(sparse, out), self.signed_windows(dense, out)
        if found is None or signed is None or not self.is_zero(found[0]):
            return None
        if (write := found[2]) is None:
            return None
        if write.name == "copy_" and write.args[1].dtype is out.dtype:
            window, part = write.args
            before = _carried(window, out, dense)
            if before is None or window.numel * _LEAST_SPARSITY > out.numel:
                return None
            total = add_call(self.body, aten.add.Tensor, before, part)
            write = _write(aten.copy_.default, window, total)
            left = (window,) * any(window.may_overlap(each) for each in signed)
        # In a narrow dtype, terms that are added to a large sum one by one would be lost.
        elif _adds(write) and out.dtype.itemsize >= 4:
            left = ()
        else:
            return None
        for each in signed:  # They get the zero that the rest of `sparse` would have added.
            if not (left and are_alike(each, left[0])):
                if (before := _carried(each, out, dense)) is None:
                    return None
                unsigned = add_call(self.body, aten.add.Tensor, before, 0)
                copy = Ref.fresh(*out[1:4])
                store = _write(aten.copy_.default, each._replace(buffer=copy.buffer), unsigned)
                self.body.append(Patch(copy, dense, store, is_copy=True))
                dense = copy
        self.signed[out.buffer] = left
        return Patch(out, dense, write, is_copy=True)

    def addition(self, out: Ref, first: Any, second: Any, alpha: Any) -> Patch | None:
        terms = first, second
        if type(alpha) is not int or alpha != 1 or out.dtype.kind == "b":
            return None
        if not all(type(each) is Ref and each[1:3] == out[1:3] for each in terms):
            return None
        if patch := self.sum(out, first, second) or self.sum(out, second, first):
            return patch
        # A sum is -0 only where both terms are.
        known = [x for each in terms if (x := self.signed_windows(each, out)) is not None]
        if known:
            self.signed[out.buffer] = min(known, key=len)
        return None

    def note(self, patch: Patch) -> None:
        out, write = patch.out, patch.write
        if write is None and are_alike(patch.base, out) and patch.base.fills_buffer:
            if patch.base.buffer not in self.changing:
                self.originals[out.buffer] = self.original(patch.base)
            return
        self.patches[out.buffer] = patch
        if out.buffer in self.signed or (signed := self.signed_windows(patch.base, out)) is None:
            return
        if write is None or _adds(write) or self.is_zero(patch.operands[-1]):
            self.signed[out.buffer] = signed
        elif write.name == "copy_" and len(signed) < _MOST_SIGNED:
            self.signed[out.buffer] = (*signed, write.results)

    def add(self, call: Call) -> None:
        out, patch = call.results, None
        is_plain = call.is_builtin and call.is_pure and not call.is_steady
        if is_plain and type(out) is Ref and all(type(each) is Ref for each in call.reads):
            is_known = out.buffer not in self.changing
            if is_fill(call):
                value = call.bound[_FILLS[call.name]]
                is_zero = type(value) in (bool, int, float) and (value, copysign(1, value)) == (
                    0,
                    1,
                )
                self.zeros[out.buffer] = is_known and is_zero
            elif call.target is aten.add.Tensor:
                patch = self.addition(out, *call.bound) if is_known and out.numel else None
            elif _makes_patch(call) and out.numel and out.fills_buffer:
                patch = self.scatter(call, out)
            if patch is not None and is_known:
                self.note(patch)
        if patch is not None or call.takes_any_layout:
            self.at_start.update(map(buffer_of, call.writes))
        self.body.append(patch or call)


def _is_scatter(call: Call) -> bool:
    return call.name in _VIEWS or call.name in _INDEXED or call.name == "as_strided_scatter"


def _makes_patch(call: Call) -> bool:
    return _is_scatter(call) or call.name in ("clone", "copy")


def find_patches(function: Function) -> bool:
    """Replace the calls that are `Patch`es, unless none of them writes."""
    if not any(map(_is_scatter, function.body)):
        return False
    finder = _Finder(function)
    for call in function.body:
        finder.add(call)
    function.body = finder.body
    function.drop_dead_code()
    return True
