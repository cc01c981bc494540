"""Operations across the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opweave.native.types import Type, i32, i64
from opweave.native.values import Operand, Value, cast, constant, emit, extremum


def _vector_literal(numbers: Sequence[int | float], element: Type) -> Value:
    if len(numbers) == 1:
        return constant(numbers[0], element)
    entries = ", ".join(constant(number, element).typed for number in numbers)
    return Value(element.vector(len(numbers)), f"<{entries}>")


def iota(lanes: int, element: Type = i32) -> Value:
    """The vector 0, 1, ..., lanes - 1."""
    return _vector_literal(range(lanes), element)


def first_lanes(count: Operand, lanes: int) -> Value:
    """A mask of the first `count` lanes; `count` may be negative or above `lanes`."""
    count = extremum(extremum(cast(count, i64), 0, largest=True), lanes, largest=False)
    return iota(lanes) < cast(count, i32)


def shuffle(x: Value, indices: Sequence[int], y: Value | None = None) -> Value:
    """The lanes of `x` at `indices`. Indices from `x.lanes` up choose lanes of `y`."""
    if y is not None and y.type != x.type:
        raise TypeError(f"cannot shuffle {x.type} with {y.type}")
    available = x.lanes if y is None else 2 * x.lanes
    if x.lanes == 1 or not all(0 <= index < available for index in indices):
        raise IndexError(f"cannot take lanes {list(indices)} of {available} in {x.type}")
    second = x if y is None else y
    if len(indices) == 1:
        return (x if indices[0] < x.lanes else second)[indices[0] % x.lanes]
    order = _vector_literal(indices, i32).typed
    return emit(x.type.vector(len(indices)), f"shufflevector {x.typed}, {second.typed}, {order}")


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors, whose side is a power of two."""
    size, rows = len(rows), list(rows)
    if size & (size - 1) or any(row.lanes != size for row in rows):
        raise ValueError(
            f"cannot transpose {[row.type for row in rows]}: not a power-of-two square"
        )
    # Each round swaps one bit of the row number with the same bit of the lane number.
    for bit in (1 << level for level in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane + bit for lane in range(size)]
        for index in range(size):
            if not index & bit:
                x, y = rows[index], rows[index + bit]
                rows[index], rows[index + bit] = shuffle(x, low, y), shuffle(x, high, y)
    return rows


def reduce_lanes(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Fold a vector to a scalar by halves, with an associative and commutative `combine`."""
    if x.lanes == 1:
        return x
    half = x.lanes // 2
    halves = combine(shuffle(x, range(half)), shuffle(x, range(half, 2 * half)))
    folded = reduce_lanes(halves, combine)
    return combine(folded, x[-1]) if x.lanes % 2 else folded


def reduce_sum(x: Value) -> Value:
    return reduce_lanes(x, lambda a, b: a + b)


def reduce_max(x: Value) -> Value:
    """The largest lane, and NaN if any lane is. For a mask: whether any lane is set."""
    return reduce_lanes(x, lambda a, b: extremum(a, b, largest=True))


def reduce_min(x: Value) -> Value:
    """The smallest lane, and NaN if any lane is. For a mask: whether every lane is set."""
    return reduce_lanes(x, lambda a, b: extremum(a, b, largest=False))
