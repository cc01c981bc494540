"""Pointwise formulas over arrays of any rank, strides and broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opweave.kernels.memory import empty
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    cast,
    current_target,
    f64,
    i64,
    kernel,
    loop,
    loop_while,
    math,
    otherwise,
    parallel,
    parallel_ranges,
    require,
    round_to,
    scalar_arg,
    select,
    stack,
    supports,
    transpose,
    value_type,
    vectors,
    when,
)

DType = np.dtype[Any]

_MAX_RANK = 64
_GRAIN = 16384
_STAGED = 256  # elements of a strided operand that are made contiguous at a time
_BLOCK = 128  # the side of the squares that a transposing copy finishes one at a time
_SMALLEST_NATIVE_COPY = 8192
_SMALLEST_SHARED_BYTES = 512 << 10  # one thread copies less before another has woken
# It has no infinity, and NumPy would make a NaN of whatever is too large.
_SATURATING, _SATURATES_AT = np.dtype(ml_dtypes.float8_e4m3fn), 448.0
_RAW = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class _Axes(NamedTuple):
    """A loop nest, innermost first. Each row of `table` is a size, then each array's stride."""

    table: Pointer
    width: int

    def row(self, axis: Value | int) -> Pointer:
        return self.table + axis * self.width

    def move(self, destination: Value, source: Value) -> None:
        for column in loop(self.width):
            self.row(destination)[column] = self.row(source)[column]


def _sorted_axes(axes: _Axes, arrays: Sequence[Array]) -> tuple[Value, Value]:
    """List the output's axes longer than 1 by rising stride; count them and the elements."""
    out = arrays[0]
    message = "the operands cannot be broadcast to the shape of the output"
    for array in arrays[1:]:
        require(array.ndim <= out.ndim, message)
    count, total = Var(0), Var(1)
    for axis in loop(out.ndim - 1, -1, -1):
        size, step = out.size(axis), out.stride(axis)
        total.value *= size
        place = Var(count.value)
        with when(size != 1):
            for earlier in loop(count.value - 1, -1, -1):
                with when(abs(axes.row(earlier)[1]) > abs(step)):
                    axes.move(earlier + 1, earlier)
                    place.value = earlier
        row = axes.row(place.value)
        row[0], row[1] = size, step
        for column, array in enumerate(arrays[1:], 2):
            row[column] = 0
            own_axis = axis - (out.ndim - array.ndim)
            with when(own_axis >= 0), when(array.size(own_axis) != 1):
                require(array.size(own_axis) == size, message)
                row[column] = array.stride(own_axis)
        count.value += size != 1
    return count.value, total.value


def _plan(arrays: Sequence[Array]) -> tuple[_Axes, Value, Value]:
    """The shortest loop nest that covers the output, its depth, and the number of elements."""
    width = len(arrays) + 1
    axes = _Axes(stack(i64, (_MAX_RANK + 1) * width), width)
    count, total = _sorted_axes(axes, arrays)
    with when(count == 0):  # a single element is one contiguous run
        for column in range(width):
            axes.row(0)[column] = 1
    last = Var(0)
    for axis in loop(1, count):
        inner, outer = axes.row(last.value), axes.row(axis)
        continues = outer[1] == inner[1] * inner[0]
        for column in range(2, width):
            continues &= outer[column] == inner[column] * inner[0]
        with when(continues):
            inner[0] *= outer[0]
        with otherwise():
            last.value += 1
            axes.move(last.value, axis)
    return axes, last.value + 1, total


def _runs(
    axes: _Axes, depth: Value, start: Value, stop: Value, longest: Value
) -> Iterator[tuple[list[Value], Value]]:
    """Walk elements `start` to `stop` in runs along the innermost axis: offsets and length."""
    columns = range(1, axes.width)
    length, steps = axes.row(0)[0], [axes.row(0)[column] for column in columns]
    indices, offsets = stack(i64, _MAX_RANK), [Var(0) for _ in columns]

    def advance(axis: Value, distance: Value) -> None:
        for offset, column in zip(offsets, columns, strict=True):
            offset.value += distance * axes.row(axis)[column]

    position, rest = Var(start % length), Var(start // length)
    for axis in loop(1, depth):
        size = axes.row(axis)[0]
        indices[axis], rest.value = rest.value % size, rest.value // size
        advance(axis, indices[axis])
    remaining = Var(stop - start)
    with loop_while(lambda: remaining.value > 0):
        count = math.minimum(math.minimum(length - position.value, remaining.value), longest)
        yield [o.value + position.value * s for o, s in zip(offsets, steps, strict=True)], count
        remaining.value -= count
        position.value += count
        with when(position.value == length):
            position.value = 0
            carry = Var(1)
            with loop_while(lambda: carry.value < depth):
                axis = carry.value
                wraps = indices[axis] + 1 == axes.row(axis)[0]
                distance = select(wraps, -indices[axis], 1)
                indices[axis] += distance
                advance(axis, distance)
                carry.value = select(wraps, axis + 1, depth)


def _bits(pointer: Pointer) -> Pointer:
    return pointer.view(f"u{pointer.dtype.itemsize}")


def _stage(first: Pointer, step: Value, count: Value, lanes: int) -> Pointer:
    """A run of an operand as contiguous memory; for a broadcast one, a single vector."""
    source, buffer = Var(first), stack(first.dtype, _STAGED)
    with when(step != 1):
        source.value = buffer
        with when(step == 0):
            _bits(buffer).store(broadcast(_bits(first).load(), lanes))
        with otherwise():
            for index in loop(count):
                _bits(buffer)[index] = _bits(first)[index * step]
    return source.value


def convert(value: Value, dtype: DType, original: object = None) -> Value:
    is_half = value_type(dtype).kind == "f" and dtype.itemsize == 2
    return round_to(value, dtype) if is_half and original is not dtype else cast(value, dtype)


@kernel
def map_kernel(
    formula: Callable[..., Any],
    inputs: tuple[DType | type[float] | type[int], ...],
    compute: DType | tuple[DType, ...],
    out: DType,
) -> None:
    """`run(out_array, *operands)` stores `formula(*operands)`, broadcast to the output's shape.

    `inputs` has a dtype for each array operand and `float` or `int` for each Python number.
    Operands are converted to `compute`, or each to its own entry of it. The output may be
    exactly one of the operands, but must not overlap them in any other way.
    """
    computes = compute if isinstance(compute, tuple) else (compute,) * len(inputs)
    arrays = [array_arg("out", out, writable=True)]
    numbers: dict[int, Value] = {}
    for slot, (given, wanted) in enumerate(zip(inputs, computes, strict=True)):
        if isinstance(given, np.dtype):
            arrays.append(array_arg(f"operand {slot}", given))
        else:
            number = scalar_arg(f"operand {slot}", {float: f64, int: i64}[given])
            numbers[slot] = convert(number, wanted)
    lanes = min(current_target().lanes(dtype) for dtype in (*computes, np.dtype(np.float32)))
    axes, depth, total = _plan(arrays)

    for start, stop in parallel_ranges(total, _GRAIN):
        out_step, *steps = (axes.row(0)[column] for column in range(1, axes.width))
        is_strided = out_step != 1
        for step in steps:
            is_strided |= (step != 0) & (step != 1)
        for offsets, count in _runs(axes, depth, start, stop, select(is_strided, _STAGED, total)):
            first, *firsts = (a.data + offset for a, offset in zip(arrays, offsets, strict=True))
            sources = [(_stage(p, s, count, lanes), s) for p, s in zip(firsts, steps, strict=True)]
            destination = Var(first)
            with when(out_step != 1):
                destination.value = stack(out, _STAGED)
            for index, mask in vectors(count, lanes):
                loads = ((p + (index & -cast(s != 0, i64))).load(lanes, mask) for p, s in sources)
                values = [
                    broadcast(numbers[slot], lanes)
                    if slot in numbers
                    else convert(next(loads), wanted, inputs[slot])
                    for slot, wanted in enumerate(computes)
                ]
                (destination.value + index).store(
                    broadcast(cast(formula(*values), out), lanes), mask
                )
            with when(out_step != 1):
                for index in loop(count):
                    _bits(first)[index * out_step] = _bits(destination.value)[index]


@kernel
def transposing_copy(raw: DType) -> Value:
    """Copy between arrays that are contiguous along different axes; or say that they are not."""
    out, source = array_arg("out", raw, writable=True), array_arg("source", raw)
    side = min(current_target().lanes(raw), 16)
    axes, depth, total = _plan([out, source])
    found = Var(0)
    for axis in loop(1, depth):
        with when((axes.row(axis)[2] == 1) & (axes.row(axis)[0] >= side)):
            found.value = axis
    across = found.value
    width, height = axes.row(0)[0], axes.row(across)[0]
    applies = (across > 0) & (axes.row(0)[1] == 1) & (width >= side)
    with when(applies):
        out_step, source_step = axes.row(across)[1], axes.row(0)[2]
        wide, high = (width + _BLOCK - 1) // _BLOCK, (height + _BLOCK - 1) // _BLOCK
        for block in parallel(total // (width * height) * wide * high, _GRAIN // _BLOCK**2):
            left, top = block % wide * _BLOCK, block // wide % high * _BLOCK
            rest, target, origin = Var(block // (wide * high)), Var(out.data), Var(source.data)
            for axis in loop(1, depth):
                with when(axis != across):
                    row = axes.row(axis)
                    index, rest.value = rest.value % row[0], rest.value // row[0]
                    target.value += index * row[1]
                    origin.value += index * row[2]
            for down in loop(top, math.minimum(top + _BLOCK, height), side):
                for along in loop(left, math.minimum(left + _BLOCK, width), side):
                    # The last tile overlaps its neighbour, so that no tile needs a mask.
                    y, x = math.minimum(down, height - side), math.minimum(along, width - side)
                    first = origin.value + x * source_step + y
                    tile = transpose([(first + i * source_step).load(side) for i in range(side)])
                    for i, values in enumerate(tile):
                        place = target.value + (y + i) * out_step + x
                        place.store(values)
                        # The processor's own prefetcher can't follow this many rows.
                        (place + 2 * side).prefetch(write=True)
                        (first + i * source_step + side).prefetch(2)
    return applies


def _contiguous_axis(array: np.ndarray) -> int | None:
    """The axis whose elements are adjacent, counted from the end."""
    for axis in range(-1, -array.ndim - 1, -1):
        if array.strides[axis] == array.itemsize and array.shape[axis] > 1:
            return axis
    return None


def _copy_bits(out: np.ndarray, source: np.ndarray) -> None:
    raw = _RAW[out.itemsize]  # one kernel moves every dtype of a size
    out, source = out.view(raw), source.view(raw)
    transposes = _contiguous_axis(source) not in (None, _contiguous_axis(out))
    if not (transposes and transposing_copy(raw)(out, source)):
        map_kernel(identity, (raw,), raw, raw)(out, source)


def broadcast_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """As `np.broadcast_shapes`, which stops at 32 dimensions."""
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"shapes {first} and {second} cannot be broadcast together")
    return tuple([b if a == 1 else a for a, b in pairs])


def identity(x: Value) -> Value:
    return x


@cache
def converts_like_numpy(source: DType, out: DType) -> bool:
    """Kernels saturate where NumPy wraps, and reach the 16-bit floats by way of float32."""
    if not (supports(source) and supports(out)):
        return False
    if value_type(source).kind != "f":
        return True
    return out.kind not in "iu" and (source.itemsize, out.itemsize) != (8, 2)


def _has_whole_strides(array: np.ndarray) -> bool:
    return array.flags.aligned or not any(step % array.itemsize for step in array.strides)


def copy(out: np.ndarray, source: np.ndarray) -> None:
    """Broadcast `source` into `out`, converting its dtype. The two may overlap."""
    is_short_run = out.nbytes < _SMALLEST_SHARED_BYTES and out.dtype == source.dtype
    if (
        out.size >= _SMALLEST_NATIVE_COPY
        and not (
            is_short_run
            and out.flags.c_contiguous
            and source.size == out.size
            and source.flags.c_contiguous
        )
        and source.ndim <= out.ndim
        and _has_whole_strides(out)
        and _has_whole_strides(source)
        and not np.may_share_memory(out, source)
    ):
        if out.dtype == source.dtype and out.itemsize in _RAW and not out.dtype.hasobject:
            if out.dtype.alignment == out.itemsize:
                _copy_bits(out, source)
                return
        elif converts_like_numpy(source.dtype, out.dtype):
            map_kernel(identity, (source.dtype,), source.dtype, out.dtype)(out, source)
            return
    if out.dtype == source.dtype:
        np.copyto(out, source)
    else:
        with np.errstate(all="ignore"):
            _cast(out, source)


def _cast(out: np.ndarray, source: np.ndarray) -> None:
    if source.ndim > out.ndim:
        out = out[*[None] * (source.ndim - out.ndim), ...]
    if out.dtype == _SATURATING:
        np.clip(source, -_SATURATES_AT, _SATURATES_AT, out, dtype=np.float32, casting="unsafe")
    elif out.dtype.kind == "u" and source.dtype.kind not in "biu":
        # A negative float wraps around. Converted directly it would on x86, and be 0 on Arm.
        if out.itemsize == 8:
            source = np.where(source >= 2.0**63, source.astype(np.float64) - 2.0**64, source)
        signed = np.int32 if out.itemsize < 4 else np.int64
        np.positive(source, out, dtype=signed, casting="unsafe")
    else:
        np.copyto(out, source, casting="unsafe")


def converted(array: np.ndarray, dtype: DType) -> np.ndarray:
    """`array` itself if it has `dtype`, or else a copy that has."""
    if array.dtype == dtype:
        return array
    copy(out := empty(array.shape, dtype), array)
    return out
