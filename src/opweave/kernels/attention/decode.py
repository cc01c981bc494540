"""Attention for a few queries, one at a time, reading the keys and values where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from opweave.kernels.attention.problem import Matrix, Problem, copy_matrix, head_of
from opweave.kernels.attention.tiles import fill
from opweave.kernels.rows import DType, exp_below, larger, tree
from opweave.native import (
    Pointer,
    Value,
    Var,
    cast,
    first_lanes,
    fma,
    kernel,
    loop,
    loop_while,
    math,
    parallel_ranges,
    reduce_lanes,
    reduce_sum,
    require,
    scratch,
    select,
    shuffle,
    vectors,
)

_VALUE_ROWS = 8
_GRAIN = 1 << 16  # multiply-adds


def _lane_sums(rows: Sequence[Value]) -> Value:
    """The vector whose lane n is the sum of the lanes of `rows[n]`."""
    lanes = len(rows)
    while len(rows) > 1:
        bit = len(rows) // 2
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        pairs = zip(rows[:bit], rows[bit:], strict=True)
        rows = [shuffle(x, low, y) + shuffle(x, high, y) for x, y in pairs]
    return rows[0]


def _rows(matrix: Matrix, first: Value, number: int, count: Value) -> list[Pointer]:
    """`number` rows from `first` on, repeating the last of the `count` that there are."""
    return [matrix.at(math.minimum(first + row, count - 1)) for row in range(number)]


def _score(problem: Problem, scores: Pointer, query: Pointer, keys: Matrix, count: Value) -> Value:
    """Add the scaled products to any mask in `scores`, pad them with -inf, and give their peak."""
    lanes, vector = problem.lanes, problem.type.vector(problem.lanes)
    peak = Var(problem.lowest, vector)
    for first in loop(0, count, lanes):
        rows, sums = _rows(keys, first, lanes, count), [Var(0, vector) for _ in range(lanes)]
        for feature, mask in vectors(problem.features, lanes):
            factors = (query + feature).load(lanes, mask)
            for total, row in zip(sums, rows, strict=True):
                total.value = fma(factors, (row + feature).load(lanes, mask), total.value)
        values = _lane_sums([total.value for total in sums]) * problem.scale
        if problem.mask is not None:
            values += (scores + first).load(lanes)
        values = select(first_lanes(count - first, lanes), values, -inf)
        (scores + first).store(values)
        peak.value = larger(values, peak.value)
    return reduce_lanes(peak.value, larger)


def _average(
    problem: Problem, sums: Pointer, weights: Pointer, values: Matrix, count: Value
) -> None:
    lanes = problem.lanes
    fill(sums, problem.value_features, cast(0, problem.type))
    number = min(_VALUE_ROWS, lanes)
    for first in loop(0, count, number):
        rows = _rows(values, first, number, count)
        factors = [weights[first + row] for row in range(number)]
        for feature, mask in vectors(problem.value_features, lanes):
            terms = [
                (p + feature).load(lanes, mask) * f for p, f in zip(rows, factors, strict=True)
            ]
            (sums + feature).store((sums + feature).load(lanes) + tree(terms))


def _without_hidden_end(problem: Problem, bias: Pointer, count: Value) -> Value:
    """How many keys are left without the masked ones at the end, as of a half-filled cache."""
    left = Var(count)
    with loop_while(
        lambda: (left.value > 0) & (bias[math.maximum(left.value - 1, 0)] <= problem.negligible)
    ):
        left.value -= 1
    return select(left.value == 0, count, left.value)


@kernel
def decode_kernel(dtype: DType, mask_dtype: DType | None) -> None:
    """`run` is as for `forward_kernel`, but keys and values must have adjacent features."""
    problem = Problem(dtype, mask_dtype)
    type, lanes = problem.type, problem.lanes
    for array in (problem.key, problem.value):
        is_dense = (array.strides[3] == 1) | (array.shape[3] <= 1)
        require(is_dense, "the features of keys and values must be adjacent")
    tasks = problem.batch * problem.heads * problem.queries
    for start, stop in parallel_ranges(tasks, _GRAIN // problem.work + 1):
        query, scores = scratch(type, problem.features), scratch(type, problem.keys + lanes)
        sums = scratch(type, problem.value_features + lanes)
        for task in loop(start, stop):
            row, pair = task % problem.queries, task // problem.queries
            batch, head = pair // problem.heads, pair % problem.heads
            count = problem.visible_keys(row + 1)
            source = head_of(problem.query, batch, head).moved(row)
            copy_matrix(Matrix(query, 0), source, 1, problem.features)
            if problem.mask is not None:
                copy_matrix(
                    Matrix(scores, 0), head_of(problem.mask, batch, head).moved(row), 1, count
                )
                count = _without_hidden_end(problem, scores, count)
            key_head = head // problem.group
            peak = _score(problem, scores, query, head_of(problem.key, batch, key_head), count)
            totals = Var(0, type.vector(lanes))
            for first in loop(0, count, lanes):
                weights = exp_below((scores + first).load(lanes), peak)
                (scores + first).store(weights)
                totals.value += weights
            total = reduce_sum(totals.value)
            _average(problem, sums, scores, head_of(problem.value, batch, key_head), count)
            factor = select(total == 0, 0, 1 / total)
            for feature in loop(0, problem.value_features, lanes):
                (sums + feature).store((sums + feature).load(lanes) * factor)
            out = head_of(problem.out, batch, head).moved(row)
            copy_matrix(out, Matrix(sums, 0), 1, problem.value_features)
            problem.logsumexp.at(batch, head, row).store(
                select(total == 0, 0, peak + math.log(total))
            )
