"""Attention for a few queries, reading the keys and values where they lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf

from opweave.kernels.attention.mending import Mender
from opweave.kernels.attention.problem import Problem, head_of, stage_mask
from opweave.kernels.attention.tiles import fill, prefetch_rows
from opweave.kernels.matmul.packing import Matrix, copy_block, index, padded
from opweave.kernels.rows import DType, exp_below, larger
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
    thread_count,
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


class _Decoder:
    """One thread's memory, with a row for each query of `heads` heads that share their keys.

    All rows use a few keys or values while those are in the first-level cache.
    """

    def __init__(self, problem: Problem, heads: Value) -> None:
        self.problem, self.heads, self.rows = problem, heads, heads * problem.queries
        sizes = (problem.features, problem.keys, problem.value_features)
        self.queries, self.scores, self.sums = (
            Matrix.of_rows(scratch(problem.type, self.rows * width), width)
            for width in (padded(size, problem.lanes) for size in sizes)
        )
        self.mender = Mender(problem)

    def _each_row(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each row, with its head counted from the first, and its query."""
        for head in loop(self.heads):
            for query in loop(self.problem.queries):
                yield head * self.problem.queries + query, head, query

    def run(self, batch: Value, first_head: Value) -> None:
        problem, key_head = self.problem, first_head // self.problem.group
        for head in loop(self.heads):
            source = head_of(problem.query, batch, first_head + head)
            copy_block(
                self.queries.starting_at(head * problem.queries), source, *problem.query.shape[2:]
            )
        count = self._load_mask(batch, first_head)
        self._score(head_of(problem.key, batch, key_head), count)
        for row, head, query in self._each_row():
            logsumexp = self._softmax(self.scores.at(row), count)
            problem.logsumexp.at(batch, first_head + head, query).store(logsumexp)
        self._average(head_of(problem.value, batch, key_head), count)
        for head in loop(self.heads):
            target = head_of(problem.out, batch, first_head + head)
            copy_block(
                target, self.sums.starting_at(head * problem.queries), *problem.out.shape[2:]
            )
            self.mender.mend(batch, first_head + head, index(0), problem.queries)

    def _load_mask(self, batch: Value, first_head: Value) -> Value:
        """Start the scores from the mask. Count the keys, less a hidden end as of a fixed cache."""
        problem, visible = self.problem, self.problem.visible_keys(self.problem.queries)
        if problem.mask is None:
            return visible
        needed = Var(0)
        for row, head, query in self._each_row():
            source = head_of(problem.mask, batch, first_head + head).starting_at(query)
            stage_mask(self.scores.starting_at(row), source, index(1), visible)
            left = self._shown_keys(self.scores.at(row), problem.visible_keys(query + 1))
            needed.value = math.maximum(needed.value, select(left == 0, visible, left))
        return needed.value

    def _shown_keys(self, bias: Pointer, count: Value) -> Value:
        left = Var(count)

        def ends_hidden() -> Value:
            last = (bias + (left.value - 1)).load(1, left.value > 0)
            return last <= self.problem.negligible

        with loop_while(ends_hidden):
            left.value -= 1
        return left.value

    def _score(self, keys: Matrix, count: Value) -> None:
        """Add the scaled products to any mask, and pad them to whole vectors with -inf."""
        problem, lanes = self.problem, self.problem.lanes
        for first in loop(0, count, lanes):
            prefetch_rows(keys.starting_at(first + lanes), lanes, problem.features, 1)
            key_rows = _rows(keys, first, lanes, count)
            for row, _, query in self._each_row():
                sums = [Var(0, problem.type.vector(lanes)) for _ in key_rows]
                for feature, mask in vectors(problem.features, lanes):
                    factors = self.queries.at(row, feature).load(lanes, mask)
                    for total, key in zip(sums, key_rows, strict=True):
                        total.value = fma(factors, (key + feature).load(lanes, mask), total.value)
                place = self.scores.at(row, first)
                values = _lane_sums([total.value for total in sums]) * problem.scale
                if problem.mask is not None:
                    values += place.load(lanes)
                seen = math.minimum(problem.visible_keys(query + 1), count)
                place.store(select(first_lanes(seen - first, lanes), values, -inf))

    def _softmax(self, scores: Pointer, count: Value) -> Value:
        """Turn a row of scores into weights, and give its logsumexp."""
        lanes, vector = self.problem.lanes, self.problem.type.vector(self.problem.lanes)
        peaks, totals = Var(self.problem.lowest, vector), Var(0, vector)
        for first in loop(0, count, lanes):
            peaks.value = larger((scores + first).load(lanes), peaks.value)
        peak = reduce_lanes(peaks.value, larger)
        for first in loop(0, count, lanes):
            weights = exp_below((scores + first).load(lanes), peak)
            (scores + first).store(weights)
            totals.value += weights
        total = reduce_sum(totals.value)
        factor = select(total == 0, 0, 1 / total)
        for first in loop(0, count, lanes):
            (scores + first).store((scores + first).load(lanes) * factor)
        return select(total == 0, 0, peak + math.log(total))

    def _average(self, values: Matrix, count: Value) -> None:
        problem, lanes = self.problem, self.problem.lanes
        fill(self.sums.data, self.rows * self.sums.row_stride, cast(0, problem.type))
        number = min(_VALUE_ROWS, lanes)
        for first in loop(0, count, number):
            ahead = values.starting_at(first + 2 * number)
            prefetch_rows(ahead, number, problem.value_features, 1)
            value_rows = _rows(values, first, number, count)
            for row in loop(self.rows):
                weights = [self.scores.at(row, first + n).load() for n in range(number)]
                for feature, mask in vectors(problem.value_features, lanes):
                    place, total = self.sums.at(row, feature), cast(-0.0, problem.type)
                    for value, weight in zip(value_rows, weights, strict=True):
                        total = fma((value + feature).load(lanes, mask), weight, total)
                    place.store(place.load(lanes) + total)


@kernel
def decode_kernel(dtype: DType, mask_dtype: DType | None) -> None:
    """`run` is as for `forward_kernel`, but keys and values must have adjacent features."""
    problem = Problem(dtype, mask_dtype)
    for array in (problem.key, problem.value):
        is_dense = (array.strides[3] == 1) | (array.shape[3] <= 1)
        require(is_dense, "the features of keys and values must be adjacent")
    # Heads that share keys go together, unless that would leave threads without work.
    heads = select(problem.batch * problem.key_heads >= thread_count(), problem.group, 1)
    grain = _GRAIN // (heads * problem.queries * problem.work) + 1
    for start, stop in parallel_ranges(problem.batch * problem.heads // heads, grain):
        decoder = _Decoder(problem, heads)
        for first in loop(start * heads, stop * heads, heads):
            decoder.run(first // problem.heads, first % problem.heads)
