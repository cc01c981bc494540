"""Reading and writing an array at positions along one axis.

Every function checks its indices before it touches anything. The loops see an array as three
axes: those before the indexed one, the indexed one, and those after it.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opweave import native
from opweave.kernels import elementwise, memory
from opweave.kernels.rows import require_shape
from opweave.native import (
    array_arg,
    current_target,
    i64,
    kernel,
    loop,
    math,
    parallel,
    parallel_ranges,
    require,
    scalar_arg,
    select,
    thread_count,
    vectors,
)

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]

_GRAIN = 16384
# Below these many elements NumPy is about as fast, and needs no compile.
_NATIVE_FROM = 4096
_NATIVE_TAKE_FROM = 65536
_MOST_ITERATED = 32  # dimensions; with more, NumPy's `at` crashes the process
_SPARSE_FROM = 8  # places for each index, from which sorting the index beats copying them all
_NARROWEST_SHARE = 32  # columns for one thread, so that threads seldom share a cache line
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_COMBINED_NATIVELY = frozenset(map(np.dtype, ("f4", "f8", "i4", "i8")))
_UFUNCS = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}
_FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "amax": math.maximum,
    "amin": math.minimum,
}


class OutOfBoundsError(IndexError, RuntimeError):
    """A bad index. PyTorch raises either class, depending on the operator and the layout."""


class Inner(enum.Enum):
    """What follows the indexed axis."""

    NOTHING = enum.auto()
    ROW = enum.auto()  # contiguous elements that share one index
    ANYTHING = enum.auto()


def _without_repeats(array: Array) -> Array:
    if 0 not in array.strides:
        return array
    return array[tuple([slice(None) if step else slice(1) for step in array.strides])]


def checked(index: Array, size: int, axis: int, *, from_end: bool = False) -> Array:
    """`index` as int64 from 0 to `size`. With `from_end`, negative ones count backwards."""
    distinct = _without_repeats(index)
    values = distinct.astype(np.int64, copy=False)
    # Seen as unsigned, a negative index is too large, so one pass checks both ends.
    if values.size and np.maximum.reduce(values.view(np.uint64), None) >= size:
        bad = (values >= size) | (values < (-size if from_end else 0))
        if bad.any():
            raise OutOfBoundsError(
                f"index {values[bad][0]} is out of bounds for dimension {axis} with size {size}"
            )
        values = np.where(values < 0, values + size, values)
    if values is distinct:
        return index
    return values if distinct is index else np.broadcast_to(values, index.shape)


def apart_from(target: Array, array: Array) -> Array:
    """`array`, or a copy if writing to `target` might change it."""
    return array.copy() if np.may_share_memory(target, array) else array


def _inner_kind(index: Array, *data: Array) -> Inner:
    if index.shape[2] == 1:
        return Inner.NOTHING
    is_row = index.strides[2] == 0 and all(each.strides[2] == each.itemsize for each in data)
    return Inner.ROW if is_row else Inner.ANYTHING


def _require_matching(table: native.Array, index: native.Array, values: native.Array) -> None:
    for axis in range(3):
        require(index.shape[axis] == values.shape[axis], "the index and the values differ in shape")
    for axis in (0, 2):
        require(index.shape[axis] == table.shape[axis], "the index doesn't fit the indexed array")


@kernel
def _gather_loop(dtype: DType, inner_kind: Inner) -> None:
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    table, index = array_arg("table", dtype, 3), array_arg("index", i64, 3)
    _require_matching(table, index, out)
    outer, count, inner = out.shape
    lanes = current_target().lanes(dtype)
    for start, stop in parallel_ranges(outer * count, _GRAIN // (inner + 1) + 1):
        for block in loop(start // count, (stop - 1) // count + 1):
            first = block * count
            for k in loop(math.maximum(start - first, 0), math.minimum(stop - first, count)):
                to, places = out.at(block, k), index.at(block, k)
                if inner_kind is Inner.NOTHING:
                    to[0] = table.at(block, places[0]).load()
                elif inner_kind is Inner.ROW:
                    row = table.at(block, places[0])
                    for column, mask in vectors(inner, lanes):
                        (to + column).store((row + column).load(lanes, mask), mask)
                else:
                    for column in loop(inner):
                        place = places[column * index.strides[2]]
                        to[column] = table.at(block, place, column).load()


@kernel
def lookup_kernel(dtype: DType, index_dtype: DType) -> None:
    """`run(out, table, index)` copies rows of the table, and checks the index as it goes."""
    out = array_arg("out", dtype, 2, writable=True, contiguous=True)
    table = array_arg("table", dtype, 2, contiguous=True)
    index, (count, width) = array_arg("index", index_dtype, 1), out.shape
    require((index.shape[0] == count) & (table.shape[1] == width), "the sizes do not match")
    lanes = current_target().lanes(dtype)
    for start, stop in parallel_ranges(count, _GRAIN // (width + 1) + 1):
        for k in loop(start, stop):
            row = index.at(k).load()
            require((row >= 0) & (row < table.shape[0]), "an index is out of bounds", IndexError)
            for column, mask in vectors(width, lanes):
                (out.at(k) + column).store((table.at(row) + column).load(lanes, mask), mask)


@kernel
def pick_kernel(dtype: DType, rank: int, count: int, from_end: bool) -> None:
    """`run(out, whole, source, *(index, size, stride))`, with `count` indices.

    Each element comes from its place in `source`, moved by each `index` times its `stride`. An
    index must be below its `size`, and with `from_end` it may count backwards. `source` starts
    where `whole` does, which holds all that it can reach. The other arrays have one shape.
    """
    out, whole = array_arg("out", dtype, rank, writable=True), array_arg("whole", dtype)
    source = array_arg("source", dtype, rank)._replace(data=whole.data)
    picks = [
        (array_arg("index", i64, rank), scalar_arg("size", i64), scalar_arg("stride", i64))
        for _ in range(count)
    ]
    for array in (source, *(index for index, _, _ in picks)):
        require_shape(array, *out.shape)

    def visit(*position: native.Value) -> None:
        if len(position) < rank:
            for each in loop(out.shape[len(position)]):
                visit(*position, each)
            return
        place = source.at(*position)
        for index, size, stride in picks:
            value = index.at(*position).load()
            if from_end:
                value = select(value < 0, value + size, value)
            require((value >= 0) & (value < size), "an index is out of bounds", IndexError)
            place += value * stride
        out.at(*position).store(place.load())

    visit()


@kernel
def scatter_kernel(dtype: DType, inner_kind: Inner, reduce: str | None) -> None:
    table = array_arg("table", dtype, 3, writable=True)
    index, source = array_arg("index", i64, 3), array_arg("source", dtype, 3)
    _require_matching(table, index, source)
    outer, count, inner = source.shape

    def place_of(*position: native.Value) -> native.Value:
        place = index.at(*position).load()
        require((place >= 0) & (place < table.shape[1]), "an index is out of bounds", IndexError)
        return place

    def update(to: native.Pointer, given: native.Pointer, lanes: int = 1, mask: Any = None) -> None:
        value = given.load(lanes, mask)
        to.store(value if reduce is None else _FORMULAS[reduce](to.load(lanes, mask), value), mask)

    # Threads own blocks or columns, never indices, so the order of updates is fixed.
    most = math.clamp(inner // _NARROWEST_SHARE, 1, thread_count())
    shares = select(outer < thread_count(), most, 1)
    width, lanes = (inner + shares - 1) // shares, current_target().lanes(dtype)
    for task in parallel(outer * shares, _GRAIN // (count * width + 1) + 1):
        block, first = task // shares, task % shares * width
        last = math.minimum(first + width, inner)
        for k in loop(count):
            place = place_of(block, k)
            if inner_kind is Inner.NOTHING:
                update(table.at(block, place), source.at(block, k))
            elif inner_kind is Inner.ROW:
                to, row = table.at(block, place, first), source.at(block, k, first)
                for column, mask in vectors(last - first, lanes):
                    update(to + column, row + column, lanes, mask)
            else:
                for column in loop(first, last):
                    place = place_of(block, k, column)
                    update(table.at(block, place, column), source.at(block, k, column))


def _three_axes(array: Array, axis: int) -> tuple[int, int, int]:
    return prod(array.shape[:axis]), array.shape[axis], prod(array.shape[axis + 1 :])


def _as_table(array: Array, axis: int, dtype: DType | None) -> Array | None:
    """A view with three axes that the loops can read as `dtype`, if there is one."""
    if dtype is None:
        return None
    try:
        return array.reshape(_three_axes(array, axis), copy=False).view(dtype)
    except ValueError:
        return None


def _as_operand(array: Array, axis: int, dtype: Any) -> Array:
    return array.reshape(_three_axes(array, axis)).view(dtype)


def _gathered(table: Array, index: Array, dtype: DType) -> Array:
    out = memory.empty(index.shape, dtype)
    _gather_loop(table.dtype, _inner_kind(index, table))(out.view(table.dtype), table, index)
    return out


def _covered(array: Array, axis: int, shape: tuple[int, ...]) -> Array:
    """The part of `array` that an index of `shape` reaches."""
    return array[tuple([slice(None if i == axis else n) for i, n in enumerate(shape)])]


def _numpy_key(axis: int, index: Array) -> tuple[Any, ...]:
    distinct = _without_repeats(index)
    if distinct.size == distinct.shape[axis] == index.shape[axis]:
        return (*[slice(None)] * axis, distinct.reshape(-1))
    key: list[Any] = [
        0 if n == 1 else np.arange(n).reshape(-1, *[1] * after)  # NumPy takes only 63 arrays
        for after, n in enumerate(index.shape[::-1])
    ]
    key[-1 - axis] = index
    return tuple(key[::-1])


def take(array: Array, axis: int, index: Array, *, from_end: bool = False) -> Array:
    """The slices of `array` at `index`, whose axes take the place of `axis`."""
    size = array.shape[axis]
    index = checked(index, size, axis, from_end=from_end)
    is_large = index.size * array.size >= _NATIVE_TAKE_FROM * size > 0
    if is_large and (table := _as_table(array, axis, _BITS.get(array.itemsize))) is not None:
        places = _as_operand(index.reshape(-1), 0, np.int64)
        spread = np.broadcast_to(places, (table.shape[0], index.size, table.shape[2]))
        shape = (*array.shape[:axis], *index.shape, *array.shape[axis + 1 :])
        return _gathered(table, spread, array.dtype).reshape(shape)
    # Otherwise NumPy's `take` copies all of it first. Mapped checkpoints are often unaligned.
    if array.flags.c_contiguous and array.flags.aligned:
        return array.take(index, axis)
    key: tuple[Any, ...] = (*[slice(None)] * axis, index)
    return array[key]


def gather(array: Array, axis: int, index: Array) -> Array:
    """One element for each of `index`: at the same place, except along `axis`."""
    index = checked(index, array.shape[axis], axis)
    array = _covered(array, axis, index.shape)
    is_large = index.size >= _NATIVE_FROM
    if is_large and (table := _as_table(array, axis, _BITS.get(array.itemsize))) is not None:
        places = _as_operand(index, axis, np.int64)
        return _gathered(table, places, array.dtype).reshape(index.shape)
    return array[_numpy_key(axis, index)]


def combine_at(reduce: str, target: Array, key: tuple[Any, ...], values: Array) -> None:
    """Combine `values` with `target[key]`, once for each time that an element is named."""
    stalls = reduce in ("sum", "prod") and _is_narrow(target)
    if not stalls and target.ndim + max(map(np.ndim, key)) <= _MOST_ITERATED:
        _UFUNCS[reduce].at(target, key, values)
        return
    # Combine in a vector of the distinct elements.
    selected = np.asarray(target[key])
    places = np.zeros(selected.shape, np.int64)
    for axis, size in enumerate(target.shape):
        along = np.arange(size).reshape(size, *[1] * (target.ndim - 1 - axis))
        places = places * size + np.broadcast_to(along, target.shape)[key]
    _, firsts, slots = np.unique(places.ravel(), return_index=True, return_inverse=True)
    wide = np.dtype(np.float32) if stalls else target.dtype
    totals = selected.ravel()[firsts].astype(wide)
    _UFUNCS[reduce].at(totals, slots, np.broadcast_to(values, selected.shape).astype(wide).ravel())
    target[key] = elementwise.converted(totals, target.dtype)[slots].reshape(selected.shape)


def _is_narrow(array: Array) -> bool:
    """Whether rounding after every step would stall a long sum."""
    return array.itemsize <= 2 and array.dtype.kind not in "biu"


def _scatter_operands(
    target: Array, axis: int, index: Array, source: Array
) -> tuple[Array, Array, Array]:
    index = apart_from(target, checked(index, target.shape[axis], axis))
    source = apart_from(target, _covered(source, -1, index.shape))
    return _covered(target, axis, index.shape), index, source


def _first_occurrences(index: Array, axis: int) -> Array:
    """For each element of `index`, the first place along `axis` that has the same value."""
    lines = _without_repeats(index).swapaxes(axis, -1)
    rows = lines.reshape(-1, lines.shape[-1])
    order = rows.argsort(kind="stable")
    ordered = np.take_along_axis(rows, order, 1)
    starts = np.where(np.diff(ordered, prepend=-1) != 0, np.arange(rows.shape[1]), 0)
    firsts = np.empty_like(order)
    leaders = np.take_along_axis(order, np.maximum.accumulate(starts, 1), 1)
    np.put_along_axis(firsts, order, leaders, 1)
    return np.broadcast_to(firsts.reshape(lines.shape).swapaxes(axis, -1), index.shape)


def update_reached(
    target: Array,
    axis: int,
    index: Array,
    source: Array,
    update: Callable[[Array, Array, Array], None],
) -> None:
    """Have `update(target, index, source)` scatter, with narrow floats widened to float32.

    Where few elements are reached, it gets only those, and an index into them. So its work and
    its temporaries are bounded by the size of `index`.
    """
    target, index, source = _scatter_operands(target, axis, index, source)
    if not index.size:
        return
    wide = np.dtype(np.float32) if _is_narrow(target) else target.dtype
    terms = elementwise.converted(source, wide)
    if index.shape[axis] * _SPARSE_FROM > target.shape[axis]:
        update(totals := elementwise.converted(target, wide), index, terms)
        if totals is not target:
            elementwise.copy(target, totals)
        return
    places = _first_occurrences(index, axis)
    update(totals := elementwise.converted(gather(target, axis, index), wide), places, terms)
    results = elementwise.converted(gather(totals, axis, places), target.dtype)
    scatter(target, axis, index, results, None)


def scatter(target: Array, axis: int, index: Array, source: Array, reduce: str | None) -> None:
    """The reverse of `gather`. `reduce` is "sum", "prod", "amax", "amin", or None to replace."""
    if reduce in ("sum", "prod") and _is_narrow(target):
        update_reached(
            target, axis, index, source, lambda to, at, by: scatter(to, axis, at, by, reduce)
        )
        return
    target, index, source = _scatter_operands(target, axis, index, source)
    combined = target.dtype if target.dtype in _COMBINED_NATIVELY else None
    dtype = _BITS.get(target.itemsize) if reduce is None else combined
    if index.size >= _NATIVE_FROM and (table := _as_table(target, axis, dtype)) is not None:
        places, values = _as_operand(index, axis, np.int64), _as_operand(source, axis, dtype)
        scatter_kernel(table.dtype, _inner_kind(places, table, values), reduce)(
            table, places, values
        )
    elif reduce is None:
        target[_numpy_key(axis, index)] = source
    else:
        combine_at(reduce, target, _numpy_key(axis, index), source)
