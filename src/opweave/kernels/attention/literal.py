"""Makes flash attention give what a product, a mask, a softmax and a product do, for all values.

The flash kernels skip hidden keys, scale before they multiply, divide last, and give zeros to a
query that sees no key. While all numbers are moderate and some key is seen, that only changes the
rounding. The other queries are computed again here, step by step.
"""

from __future__ import annotations

from math import inf

from opweave.kernels.attention.problem import Problem, head_of
from opweave.kernels.matmul.packing import Matrix, copy_block, index
from opweave.kernels.rows import DType, larger
from opweave.native import (
    Pointer,
    Value,
    Var,
    cast,
    check_interrupt,
    fma,
    kernel,
    loop,
    math,
    otherwise,
    parallel_ranges,
    reduce_sum,
    scratch,
    select,
    vectors,
    when,
)

# With a scale up to this and operands up to the other, scores stay far from `Problem.ordinary`.
LARGEST_SCALE = 2.0**20
_LARGEST_SUM = 2.0**40  # of the absolute values in a head's queries, keys or values
_GRAIN = 1 << 16  # elements


def _is_moderate(problem: Problem, matrix: Matrix, rows: Value, columns: Value) -> Value:
    lanes, flips = problem.lanes, matrix.column_stride != 1
    lines, length = select(flips, columns, rows), select(flips, rows, columns)
    strides = matrix.row_stride, matrix.column_stride
    apart, step = select(flips, *strides[::-1]), select(flips, *strides)
    totals, rest = Var(0, problem.type.vector(lanes)), Var(0, problem.type)
    for line in loop(lines):
        start, sums = matrix.data + line * apart, Var(0, problem.type.vector(lanes))
        with when(step == 1):
            for place, mask in vectors(length, lanes):
                sums.value += abs((start + place).load(lanes, mask))
        with otherwise():
            for place in loop(length):
                rest.value += abs(start[place * step])
        totals.value += sums.value
    return reduce_sum(totals.value) + rest.value <= _LARGEST_SUM


class _Head:
    """A head's keys with a row for each feature, and its values with one for each key."""

    def __init__(self, problem: Problem) -> None:
        self.problem, type, keys = problem, problem.type, problem.keys
        self.keys = Matrix.of_rows(scratch(type, problem.features * keys), keys)
        width = problem.value_features
        self.values = Matrix.of_rows(scratch(type, keys * width), width)
        self.scores, self.sums = scratch(type, keys), scratch(type, width)

    def _multiply(self, out: Pointer, row: Matrix, right: Matrix, depth: Value) -> None:
        lanes = self.problem.lanes
        for column, mask in vectors(right.row_stride, lanes):
            total = Var(0, self.problem.type.vector(lanes))
            for step in loop(depth):
                factors = right.at(step, column).load(lanes, mask)
                total.value = fma(factors, row.at(0, step).load(), total.value)
            (out + column).store(total.value, mask)

    def attend(self, batch: Value, head: Value, query: Value) -> None:
        problem, scores = self.problem, self.scores
        row = head_of(problem.query, batch, head).starting_at(query)
        self._multiply(scores, row, self.keys, problem.features)
        peak, total = Var(-inf, problem.type), Var(0, problem.type.vector(problem.lanes))
        for key in loop(problem.keys):
            score = scores[key] * problem.scale
            if problem.mask is not None:
                mask = problem.mask.at(batch, head, query, key).load()
                score = select(mask, score, -inf) if mask.type.kind == "b" else score + mask
            scores[key], peak.value = score, larger(score, peak.value)
        for key, active in vectors(problem.keys, problem.lanes):
            weights = math.exp((scores + key).load(problem.lanes, active) - peak.value)
            (scores + key).store(weights, active)
            total.value += weights if active is None else select(active, weights, 0)
        factor = cast(1, problem.type) / reduce_sum(total.value)
        for key, active in vectors(problem.keys, problem.lanes):
            (scores + key).store((scores + key).load(problem.lanes, active) * factor, active)
        self._multiply(self.sums, Matrix.of_rows(scores, 0), self.values, problem.keys)
        out = head_of(problem.out, batch, head).starting_at(query)
        copy_block(out, Matrix.of_rows(self.sums, 0), index(1), problem.value_features)


@kernel
def literal_kernel(dtype: DType, mask_dtype: DType | None) -> None:
    """`run` takes what a forward kernel has just been given, which must not be causal."""
    problem = Problem(dtype, mask_dtype)
    grain = _GRAIN // (problem.work + problem.queries * problem.features) + 1
    for start, stop in parallel_ranges(problem.batch * problem.key_heads, grain):
        copy = _Head(problem)
        for number in loop(start, stop):
            batch, shared = number // problem.key_heads, number % problem.key_heads
            keys, values = (head_of(each, batch, shared) for each in (problem.key, problem.value))
            are_moderate = _is_moderate(problem, keys, problem.keys, problem.features)
            are_moderate &= _is_moderate(problem, values, problem.keys, problem.value_features)
            is_copied = Var(False)
            for head in loop(shared * problem.group, (shared + 1) * problem.group):
                queries = head_of(problem.query, batch, head)
                holds = are_moderate & _is_moderate(problem, queries, *problem.query.shape[2:])
                for query in loop(problem.queries):
                    # It is 0 for a query that sees no key, and not finite if the mask has NaN.
                    logsumexp = problem.logsumexp.at(batch, head, query).load()
                    with when(~(holds & (logsumexp != 0) & (abs(logsumexp) < inf))):
                        with when(~is_copied.value):
                            copy_block(copy.keys, keys.transposed(), problem.features, problem.keys)
                            copy_block(copy.values, values, problem.keys, problem.value_features)
                            is_copied.value = True
                        check_interrupt()
                        copy.attend(batch, head, query)
