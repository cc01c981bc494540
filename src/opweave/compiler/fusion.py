"""Joins loops into fused kernels, and those to the products whose results they finish."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opweave.compiler.ir import Buffer, Function, Launch, Loop, Ref, buffer_of, same_layout
from opweave.core import dtypes
from opweave.core.geometry import Shape
from opweave.kernels.elementwise import transposing_copy
from opweave.kernels.fused import Load, Number, Reduce, Term, fused_kernel
from opweave.native.steps import MOST_ARGUMENTS

_MOST_OPERANDS = MOST_ARGUMENTS - 8
_MOST_LOOPS = 64
_MOST_HELD = 8
_SMALLEST_TRANSPOSE = 8192
_BITS = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}


class _Group:
    """Loops that run as one, of which only the last stores its result.

    Each has the group's shape, or one value for each of its rows, or a single value.
    """

    def __init__(self, root: Loop, held: set[Buffer]) -> None:
        self.held = held  # the temporaries that must all last until it runs
        self.root, self.loops, self.operands = root, [root], len(root.operands)
        self.reduces = isinstance(root.term, Reduce)
        self.shape = _domain(root)

    def admit(self, loop: Loop, held: set[Buffer]) -> bool:
        shape, rows = _domain(loop), (*self.shape[:-1], 1)
        if len(self.loops) == _MOST_LOOPS or self.operands + len(loop.operands) > _MOST_OPERANDS:
            return False
        if len(held := held | self.held) > max(_MOST_HELD, len(self.held)):
            return False
        if isinstance(loop.term, Reduce):
            if not self.shape or loop.out.shape != rows or self.shape not in (shape, rows):
                return False
            self.shape, self.reduces = shape, True
        elif shape != self.shape and shape != rows and loop.out.numel > 1:
            return False
        self.held = held
        self.loops.insert(0, loop)
        self.operands += len(loop.operands) - 1
        return True

    @property
    def reads(self) -> list[Ref]:
        inside = {loop.out for loop in self.loops[:-1]}
        found = (each for loop in self.loops for each in loop.reads if each not in inside)
        return list(dict.fromkeys(found))

    def launch(self, columns: int | None = None, moved: tuple[Ref, Ref] | None = None) -> Any:
        """The kernel's call; None if rows can't have `columns`. `moved` replaces an operand."""
        reads, out = self.reads, self.root.out
        given = [moved[1] if moved and each == moved[0] else each for each in reads]
        refs = [each.expanded(self.shape) for each in (out, *given)]
        if (arranged := _arranged(refs, self.reduces, columns)) is None:
            return None
        windows = dict(zip(reads, arranged[1:], strict=True))
        terms: list[Term] = []
        arguments: list[Any] = []
        places: dict[Ref, int] = {}
        for loop in self.loops:
            sources = []
            for each in loop.operands:
                if not isinstance(each, Ref):
                    terms.append(Number(isinstance(getattr(each, "value", each), int)))
                    arguments.append(each)
                elif each not in places:
                    places[each] = len(terms)
                    terms.append(_load(windows[each]))
                    arguments.append(windows[each])
                sources.append(places[each] if isinstance(each, Ref) else len(terms) - 1)
            places[loop.out] = len(terms)
            terms.append(loop.term._replace(sources=tuple(sources)))
        shape = arranged[0].shape
        kernel = fused_kernel(tuple(terms), _load(arranged[0]), len(shape))
        arguments = [0, prod(shape[:-1]), 0, shape[-1], arranged[0], *arguments]
        name = " + ".join(loop.name for loop in self.loops)
        return Launch(name, kernel, arguments, [out], is_pointwise=not self.reduces)


def _domain(loop: Loop) -> Shape:
    return loop.reads[0].shape if isinstance(loop.term, Reduce) else loop.out.shape


def _load(ref: Ref) -> Load:
    return Load(ref.dtype.numpy, int(ref.strides[-1]) if ref.strides[-1] <= 1 else None)


def _arranged(refs: Sequence[Ref], keeps_rows: bool, columns: int | None) -> list[Ref] | None:
    """Tensors of one shape with the fewest axes, at least two, in the first's memory order."""
    shape, out = refs[0].shape, refs[0].strides
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    dims.sort(key=lambda dim: (not keeps_rows or dim < len(shape) - 1, out[dim]))
    axes: list[tuple[int, list[int]]] = []  # innermost first
    for dim in dims:
        steps = [each.strides[dim] for each in refs]
        if axes and not (len(axes) == 1 and (keeps_rows or axes[0][0] == columns)):
            size, inner = axes[-1]
            if steps == [size * step for step in inner]:
                axes[-1] = size * shape[dim], inner
                continue
        axes.append((shape[dim], steps))
    axes += [(1, [1] * len(refs))] * (2 - len(axes))
    if columns not in (None, axes[0][0]):
        return None
    sizes = tuple([size for size, _ in reversed(axes)])
    return [
        ref._replace(shape=sizes, strides=tuple([steps[place] for _, steps in reversed(axes)]))
        for place, ref in enumerate(refs)
    ]


class _Schedule:
    """Fusing delays a step. This tells when its operands would no longer hold what it needs."""

    def __init__(self, function: Function) -> None:
        self.body = function.body
        self.times = {item: time for time, item in enumerate(function.body)}
        self.writes: dict[Buffer, list[int]] = {}
        for item, time in self.times.items():
            for each in item.writes:
                self.writes.setdefault(buffer_of(each), []).append(time)

    def is_written_once(self, ref: Ref) -> bool:
        return len(self.writes[ref.buffer]) == 1

    def is_computed(self, ref: Ref) -> bool:
        """Whether a step that can't be fused makes it, so that it takes memory until it is read."""
        times = () if ref.is_fixed else self.writes.get(ref.buffer, ())
        return len(times) > 1 or any(type(self.body[time]) is not Loop for time in times)

    def can_wait(self, item: Loop | Launch, root: Loop, *, reads_first: bool) -> bool:
        """`reads_first` says that each element is read before `root` writes to that place."""
        start, end = self.times[item], self.times[root]
        for ref in item.reads:
            times = self.writes.get(ref.buffer, ())
            if (place := bisect(times, start)) < len(times) and times[place] <= end:
                is_safe = (reads_first and ref == root.out) or not ref.may_overlap(root.out)
                if times[place] < end or not is_safe:
                    return False
        return True


def _groups(function: Function, uses: dict[Buffer, Any], schedule: _Schedule) -> Any:
    """The group of each loop. A loop joins its readers if they are all in one group."""
    groups: dict[Loop, _Group] = {}
    for loop in reversed(function.body):
        if isinstance(loop, Loop):
            readers = uses[loop.out.buffer]
            group = groups.get(readers[0][0])
            held = {each.buffer for each in loop.reads if schedule.is_computed(each)}
            joins = (
                group is not None
                and schedule.is_written_once(loop.out)
                and all(groups.get(item) is group and ref == loop.out for item, ref in readers)
                and schedule.can_wait(loop, group.root, reads_first=True)
                and group.admit(loop, held)
            )
            groups[loop] = group if group is not None and joins else _Group(loop, held)
    return groups


def _with_epilogue(product: Launch, operand: Ref, group: _Group) -> Launch | None:
    """`product`, writing to the group's result and finishing each block of that in place."""
    out, old = group.root.out, operand.buffer
    is_alike = operand[1:3] == out[1:3] and same_layout(out.shape, operand.strides, out.strides)
    if group.reduces or not is_alike or not operand.fills_buffer:
        return None
    if any(each.buffer is out.buffer and each.may_overlap(out) for each in group.reads):
        return None  # The product would have written over it.
    if (epilogue := group.launch(product.columns, (operand, out))) is None:
        return None

    def finished(launch: Launch) -> Launch:
        arguments = [
            each._replace(buffer=out.buffer, offset=out.offset + each.offset)
            if isinstance(each, Ref) and each.buffer is old
            else each
            for each in launch.arguments[:-1]
        ]
        name, fallback = f"{launch.name} + {epilogue.name}", launch.fallback
        fallback = fallback and finished(fallback)
        return Launch(name, launch.kernel, [*arguments, epilogue], [out], fallback)

    return finished(product)


def _alone(group: _Group) -> Launch:
    launch: Launch = group.launch()
    if launch.name == "copy":
        bits = _BITS[group.root.out.dtype.itemsize]
        out, source = (each._replace(dtype=bits) for each in launch.arguments[4:])
        if source.strides[-1] > 1 and out.numel >= _SMALLEST_TRANSPOSE:
            kernel = transposing_copy(np.dtype(bits.numpy))
            return Launch("transpose", kernel, [out, source], launch.writes, launch)
    return launch


def fuse(function: Function) -> None:
    """Leave only launches and Python's calls."""
    uses, schedule = function.uses(), _Schedule(function)
    groups = _groups(function, uses, schedule)
    body: list[Any] = []
    products: dict[Buffer, int] = {}  # where in the body those are that could take an epilogue
    for item in function.body:
        if not isinstance(item, Loop):
            if isinstance(item, Launch) and item.columns is not None:
                products[item.writes[0].buffer] = len(body)
            body.append(item)
        elif (group := groups[item]).root is item:
            launch = None
            for operand in reversed(group.reads):
                if launch is None and operand.buffer in products:
                    readers, place = uses[operand.buffer], products[operand.buffer]
                    if (
                        all(groups.get(x) is group and ref == operand for x, ref in readers)
                        and schedule.is_written_once(operand)
                        and schedule.can_wait(body[place], item, reads_first=False)
                    ):
                        launch = _with_epilogue(body[place], operand, group)
                        body[place] = None if launch else body[place]
            body.append(launch or _alone(group))
    function.body = [item for item in body if item is not None]
