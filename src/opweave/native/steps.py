"""Many kernel calls as one: a table of steps, and the native loop that walks it without the GIL.

Kernels read an array's fields straight from its object, so a step gives them a record with the
same layout. The table is never written to, and threads may walk it at once over different memory.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opweave.native import bounds, timeline
from opweave.native.arguments import addresses_arg, array_arg
from opweave.native.builder import current
from opweave.native.control import Var, loop, loop_while, require, when
from opweave.native.jit import Compiled, body_addresses, kernel
from opweave.native.pointers import Pointer, pointer_from, stack
from opweave.native.tasks import release_gil, scratch
from opweave.native.types import f64, i64
from opweave.native.values import Operand, Value, cast

MOST_ARGUMENTS = 48
_NO_NUMBERS = np.zeros(0)

# The words of a record. The first, an object's reference count, says what the walk fills in.
# `_BASE` links `_DATA` to a variable: it is that one's position plus one, or else zero.
_SOURCE, _TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DESCR, _FLAGS, _RECORD = range(10)
_NOTHING, _PREVIOUS_STEP = -1, -2
_CONTIGUOUS, _ALIGNED_AND_WRITABLE = 0x1, 0x500
# The words that start a step. Its records follow them in the table, their addresses in a frame.
_BODY, _COUNT, _WHEN, _HEADER = range(4)
_NEVER, _ALWAYS, _AFTER_FALSE = range(3)
_FRAME = _HEADER + MOST_ARGUMENTS * (1 + _RECORD)


class Variable(NamedTuple):
    """Stands for a size, stride, offset or number that each call gives at this position."""

    position: int


class Region(NamedTuple):
    """An array that starts `offset` bytes after array number `base` does. Strides count bytes."""

    base: int
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_contiguous: bool


class Step(NamedTuple):
    """A kernel and its arguments: regions, numbers, and a step or None for a `step_arg`.

    A kernel with a `fallback` returns a truth value, and the fallback runs if that is false.
    """

    kernel: Compiled
    arguments: Sequence[Any]
    fallback: Step | None = None
    name: str = "kernel"  # in profiles


def _invoke(body: Value, arguments: Pointer, result: Pointer) -> None:
    function, callee = current(), pointer_from(body, i64).address.ref
    passed = f"{arguments.address.typed}, {result.address.typed}"
    function.propagate(function.assign(f"call ptr {callee}({passed})"))


def call_step(step: Value, *leading: Operand) -> None:
    """Run what `step_arg` gave, if anything, with these integers as its first arguments."""
    with when(step != 0):
        frame, arguments = pointer_from(step, i64), stack(i64, MOST_ARGUMENTS)
        for place in loop(len(leading), frame[_COUNT]):
            arguments[place] = frame[_HEADER + place]
        for position, number in enumerate(leading):
            record = stack(i64, _DATA + 1)
            record[_TYPE], record[_DATA] = 0, number
            arguments[position] = record.as_integer()
        _invoke(frame[_BODY], arguments, stack(i64, 1))


@kernel
def _walk() -> None:
    table = array_arg("table", i64, 1, contiguous=True)
    given_sizes = array_arg("sizes", i64, 2, contiguous=True)
    numbers = array_arg("numbers", f64, 1, contiguous=True).data
    bases, base_count = addresses_arg("bases")
    release_gil()
    filled = scratch(i64, given_sizes.shape[0])
    for place in loop(given_sizes.shape[0]):
        filled[place], link = given_sizes.data[2 * place], given_sizes.data[2 * place + 1]
        with when(link != 0):
            filled[place] = cast(numbers[link - 1], i64)
    sizes = filled.as_integer()
    frames, position, turn = stack(i64, 2 * _FRAME), Var(0), Var(0)
    result = stack(i64, 1)
    result[0] = 0
    with loop_while(lambda: position.value < table.shape[0]):
        step, frame = table.data + position.value, frames + turn.value * _FRAME
        frame[_BODY], frame[_COUNT] = step[_BODY], step[_COUNT]
        for place in loop(step[_COUNT]):
            given = step + _HEADER + place * _RECORD
            record = frame + _HEADER + MOST_ARGUMENTS + place * _RECORD
            for word in range(_RECORD):
                record[word] = given[word]
            source, link = given[_SOURCE], given[_BASE]
            with when(link != 0):
                record[_DATA], record[_BASE] = cast(numbers[link - 1], i64), 0
                with when(source == _NOTHING):
                    (record + _NDIM).view(f64).store(numbers[link - 1])
            with when(source >= 0):
                require(source < base_count, "a step's array is missing")
                require(bases[source] != 0, "a step's array is missing")
                record[_DATA] += bases[source]
                record[_SHAPE] += sizes
                record[_STRIDES] += sizes
            with when(source == _PREVIOUS_STEP):
                record[_DATA] = (frames + (1 - turn.value) * _FRAME).as_integer()
            frame[_HEADER + place] = record.as_integer()
        with when((step[_WHEN] == _ALWAYS) | (step[_WHEN] == _AFTER_FALSE) & (result[0] & 1 == 0)):
            _invoke(step[_BODY], frame + _HEADER, result)
        position.value += _HEADER + step[_COUNT] * _RECORD
        turn.value = 1 - turn.value


def _number_record(number: float, link: int, source: int = _NOTHING) -> list[int]:
    (real,) = struct.unpack("q", struct.pack("d", number))
    return [source, 0, number if isinstance(number, int) else 0, real, 0, 0, link, 0, 0]


def _filled(sizes: Sequence[Any], numbers: np.ndarray) -> tuple[int, ...]:
    return tuple([int(numbers[n.position]) if type(n) is Variable else n for n in sizes])


def _check_inside(region: Region, base: np.ndarray, numbers: np.ndarray) -> None:
    (offset,), shape, strides = (_filled(x, numbers) for x in ([region.offset], *region[3:5]))
    region = region._replace(offset=offset, shape=shape, strides=strides)
    reaches = [(size - 1) * step for size, step in zip(region.shape, region.strides, strict=True)]
    start, (lowest, end) = base.ctypes.data + region.offset, byte_bounds(base)
    first = start + sum(min(reach, 0) for reach in reaches)
    last = start + sum(max(reach, 0) for reach in reaches)
    if 0 not in region.shape and not lowest <= first <= last <= end - region.dtype.itemsize:
        raise SystemError(f"{region} is outside of its array of {end - lowest} bytes")


class Steps:
    """Call it with a list of arrays, and the variables' values in float64, to run the steps.

    Only `bounds` checks regions against the arrays.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        words: list[int] = []
        sizes: list[tuple[int, int]] = []
        places: dict[tuple[int, ...], int] = {}
        self._dtypes: dict[int, np.dtype[Any]] = {}  # keeps alive what the table points to

        self._checked: list[Region] = []
        are_checked = bounds.are_checked()
        self._variables = 0

        def linked(number: Any) -> tuple[Any, int]:
            if type(number) is not Variable:
                return number, 0
            self._variables = max(self._variables, number.position + 1)
            return 0, number.position + 1

        def stored(numbers: tuple[int, ...]) -> int:
            if numbers not in places:
                places[numbers] = len(sizes) * 8
                sizes.extend(map(linked, numbers))
            return places[numbers]

        def add(step: Step, time: int) -> None:
            if len(step.arguments) > MOST_ARGUMENTS:
                raise ValueError(f"a step takes at most {MOST_ARGUMENTS} arguments")
            records: list[int] = []
            for each in step.arguments:
                if type(each) is Region:
                    self._dtypes[id(each.dtype)] = each.dtype
                    self._checked += [each] * are_checked
                    flags = _ALIGNED_AND_WRITABLE | _CONTIGUOUS * each.is_contiguous
                    offset, link = linked(each.offset)
                    records += (each.base, id(np.ndarray), offset, len(each.shape))
                    records += (stored(each.shape), stored(each.strides), link)
                    records += (id(each.dtype), flags)
                elif type(each) is Step:
                    add(each, _NEVER)
                    records += _number_record(0, 0, _PREVIOUS_STEP)
                else:
                    records += _number_record(*linked(0 if each is None else each))
            words.extend((body_addresses[step.kernel], len(step.arguments), time, *records))
            if step.fallback is not None:
                add(step.fallback, _AFTER_FALSE)

        self._parts: list[tuple[slice, str, list[Any]]] = []
        for step in steps:
            start = len(words)
            add(step, _ALWAYS)
            operands = [(each.shape, each.dtype) for each in step.arguments if type(each) is Region]
            self._parts.append((slice(start, len(words)), step.name, operands))
        self._table = np.array(words, np.int64)
        self._sizes = np.array(sizes, np.int64).reshape(-1, 2)
        self._walk = _walk()

    def __call__(self, bases: list[Any], numbers: np.ndarray = _NO_NUMBERS) -> None:
        if len(numbers) < self._variables:
            raise ValueError("a step's variable is missing")
        for region in self._checked:
            if region.base < len(bases) and isinstance(base := bases[region.base], np.ndarray):
                _check_inside(region, base, numbers)
        if (line := timeline.current) is None:
            self._walk(self._table, self._sizes, numbers, bases)
            return
        for part, name, operands in self._parts:
            table = self._table[part]
            shown = [(_filled(shape, numbers), dtype) for shape, dtype in operands]
            with line.span(name, "kernel", shown):
                self._walk(table, self._sizes, numbers, bases)
