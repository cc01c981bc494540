"""The arguments that the attention kernels share, checked and cut into matrices."""

from __future__ import annotations

from math import inf

import numpy as np

from opweave.kernels.matmul.packing import Matrix, index
from opweave.kernels.rows import DType, compute_dtype, larger, require_shape
from opweave.native import (
    Array,
    Type,
    Value,
    Var,
    array_arg,
    boolean,
    cast,
    current_target,
    i64,
    loop,
    math,
    otherwise,
    reduce_max,
    require,
    scalar_arg,
    select,
    subroutine,
    u8,
    value_type,
    vectors,
    when,
)


def head_of(array: Array, batch: Value, head: Value) -> Matrix:
    return Matrix(array.at(batch, head), *array.strides[2:])


def row_of(array: Array, batch: Value, head: Value) -> Matrix:
    return Matrix(array.at(batch, head), index(0), array.strides[2])


@subroutine
def stage_mask(target: Matrix, mask: Matrix, rows: Value, columns: Value) -> None:
    """Write what the mask adds to each score, in contiguous rows: for a boolean, 0 or -inf."""
    type = value_type(target.data.dtype)
    lanes = current_target().lanes(type)

    def bias(values: Value) -> Value:
        return select(values, cast(0, type), -inf) if values.type.kind == "b" else values

    for row in loop(rows):
        written, read = target.at(row), mask.at(row)
        with when(mask.column_stride == 1):
            for column, active in vectors(columns, lanes):
                (written + column).store(bias((read + column).load(lanes, active)), active)
        with otherwise():
            for column in loop(columns):
                written[column] = bias(read[column * mask.column_stride])


@subroutine
def survey_mask(
    mask: Matrix, rows: Value, columns: Value, threshold: Value
) -> tuple[Value, Value, Value]:
    """Of a mask with contiguous rows, look at each vector's worth of columns.

    Gives the first and the end of those that exceed `threshold` anywhere, and a bit for each
    of these that says whether it changes any score.
    """
    type, lanes = threshold.type, current_target().lanes(threshold.type)
    first, stop, biased = Var(columns), Var(0), Var(0)
    for column, active in vectors(columns, lanes):
        if mask.data.dtype.kind == "b":
            highest, lowest = Var(0, u8.vector(lanes)), Var(1, u8.vector(lanes))
            for row in loop(rows):
                kept = (mask.at(row) + column).view(u8).load(lanes, active)
                highest.value |= kept
                lowest.value = math.minimum(lowest.value, kept)
            shows, changes = highest.value != 0, lowest.value == 0
        else:
            highest, sizes = Var(-inf, type.vector(lanes)), Var(0, type.vector(lanes))
            for row in loop(rows):
                values = cast((mask.at(row) + column).load(lanes, active), type)
                highest.value = larger(values, highest.value)
                sizes.value += abs(values)
            shows, changes = (highest.value > threshold) | math.isnan(sizes.value), sizes.value != 0
        if active is not None:
            shows, changes = shows & active, changes & active
        with when(reduce_max(shows)):
            first.value = math.minimum(first.value, column)
            stop.value = math.minimum(column + lanes, columns)
        biased.value |= cast(reduce_max(changes), i64) << column // lanes
    inside = (1 << (stop.value + (lanes - 1)) // lanes) - (1 << first.value // lanes)
    return first.value, stop.value, biased.value & inside


def _broadcast_mask(mask: Array, shape: tuple[Value, ...]) -> Array:
    require(mask.ndim <= 4, "the mask has more than 4 dimensions")
    strides = []
    for from_end, wanted in zip(range(4, 0, -1), shape, strict=True):
        axis, stride = mask.ndim - from_end, Var(0)
        with when(axis >= 0), when(mask.size(axis) != 1):
            require(mask.size(axis) == wanted, "the mask does not broadcast to the scores")
            stride.value = mask.stride(axis)
        strides.append(stride.value)
    return mask._replace(shape=shape, strides=tuple(strides))


class Problem:
    """Declares the arguments `query, key, value, [mask], causal, scale, out, logsumexp`."""

    def __init__(self, dtype: DType, mask_dtype: DType | None, *, writes: bool = True) -> None:
        self.type: Type = value_type(dtype)
        self.lanes = current_target().lanes(dtype)
        self.lowest = float(np.finfo(compute_dtype(dtype)).min)
        self.query = array_arg("query", dtype, 4)
        self.batch, self.heads, self.queries, self.features = self.query.shape
        self.key = array_arg("key", dtype, 4)
        self.value = array_arg("value", dtype, 4)
        _, self.key_heads, self.keys, self.value_features = self.value.shape
        scores = (self.batch, self.heads, self.queries, self.keys)
        self.mask = (
            None if mask_dtype is None else _broadcast_mask(array_arg("mask", mask_dtype), scores)
        )
        self.causal = cast(scalar_arg("causal", np.int64), boolean)
        self.scale = scalar_arg("scale", self.type)
        self.out = array_arg("out", dtype, 4, writable=writes)
        self.logsumexp = array_arg("logsumexp", compute_dtype(dtype), 3, writable=writes)

        self.group = self.heads // self.key_heads
        require(self.group * self.key_heads == self.heads, "key heads must divide query heads")
        require_shape(self.key, self.batch, self.key_heads, self.keys, self.features)
        require_shape(self.value, self.batch, *self.value.shape[1:])
        require_shape(self.out, *scores[:3], self.value_features)
        require_shape(self.logsumexp, *scores[:3])

    def visible_keys(self, queries: Value) -> Value:
        """How many keys the first `queries` queries see between them, before any mask."""
        return select(self.causal, math.minimum(queries, self.keys), self.keys)

    @property
    def work(self) -> Value:
        """Roughly the multiply-adds of one query."""
        return (self.keys + 16) * (self.features + self.value_features + 16)

    @property
    def negligible(self) -> float:
        """A mask at most this hides a key as surely as -inf, if some score is above `ordinary`."""
        return self.lowest * 0.99  # bfloat16's lowest number is a little above float32's

    @property
    def ordinary(self) -> float:
        return self.lowest * 1e-6
