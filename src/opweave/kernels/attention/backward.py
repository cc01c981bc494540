"""The gradients of attention, with each block of weights computed again from the logsumexp."""

from __future__ import annotations

from math import inf

from opweave.kernels.attention.problem import Problem, head_of, row_of
from opweave.kernels.attention.tiles import FEWEST_ROWS, Tile, fill, zeroed
from opweave.kernels.attention.worker import KEY_BLOCK, Span, Task, Worker
from opweave.kernels.matmul.packing import Matrix, copy_block, index, padded
from opweave.kernels.rows import DType, require_shape
from opweave.native import (
    Array,
    Value,
    Var,
    array_arg,
    cast,
    fma,
    kernel,
    loop,
    math,
    otherwise,
    parallel_ranges,
    reduce_sum,
    release_gil,
    scratch,
    select,
    vectors,
    when,
)

_MOST_QUERIES = 256
_GRAIN = 1 << 18  # multiply-adds of the forward pass
# A larger logsumexp has lost the logarithm to rounding, as in a row that is masked with -1e9.
_LARGEST_USABLE_LOGSUMEXP = 1e3


class _Backward(Worker):
    """Sums the gradients of one head of keys and values over all the queries that it serves."""

    def __init__(self, problem: Problem, tile: Tile, capacity: Value, grad: Array) -> None:
        super().__init__(problem, tile, capacity)
        type, self.grad = tile.type, grad
        width, value_width = (
            padded(n, tile.width) for n in (problem.features, problem.value_features)
        )
        self.query_rows = Matrix.of_rows(zeroed(type, capacity * width), width)
        self.grad_rows = Matrix.of_rows(zeroed(type, capacity * value_width), value_width)
        self.grads = zeroed(type, capacity * self.value_depth)
        self.outputs = Matrix.of_rows(scratch(type, tile.width * value_width), value_width)
        self.baselines = zeroed(type, capacity)  # each query's output times its gradient
        self.slopes = Matrix.of_rows(
            scratch(type, (KEY_BLOCK + FEWEST_ROWS) * tile.width), tile.width
        )
        self.of_queries = scratch(type, capacity * self.depth)
        self.finite_keys = Matrix.of_rows(zeroed(type, KEY_BLOCK * self.depth), self.depth)
        self.key_rows = problem.keys + FEWEST_ROWS
        self.of_keys = Matrix.of_rows(scratch(type, self.key_rows * width), width)
        self.of_values = Matrix.of_rows(scratch(type, self.key_rows * value_width), value_width)

    def pack(self, keys: Matrix, values: Matrix, count: Value) -> None:
        """Numbers that are not finite become zeros, so that a weight of zero hides them.

        They still reach a query that sees them, through its scores and its output.
        """
        super().pack(keys, values, count)
        for target, source in ((self.finite_keys, self.keys), (self.values, self.values)):
            for place in loop(0, count * source.row_stride, self.tile.lanes):
                numbers = (source.data + place).load(self.tile.lanes)
                (target.data + place).store(select(abs(numbers) < inf, numbers, 0))

    def start_head(self) -> None:
        for sums in (self.of_keys, self.of_values):
            fill(sums.data, self.key_rows * sums.row_stride, cast(0, self.tile.type))

    def run(self, task: Task, grad_query: Matrix) -> None:
        problem, tile = self.problem, self.tile
        self.load_queries(task)
        self._load_gradients(task)
        fill(self.of_queries, padded(task.length, tile.width) * self.depth, cast(0, tile.type))
        is_usable = self._load_softmax(task)
        threshold = select(is_usable, cast(problem.negligible, tile.type), -inf)
        for phase in loop(select(is_usable, 1, 0), 2):
            for span in self.spans(task, threshold):
                self.score(tile, task, span)
                with when(phase == 0):
                    self.advance_softmax(tile, span)
                with otherwise():
                    self._differentiate(task, span)
        for offset, rows in self.panels(task):
            sums = self.panel(self.of_queries, offset, self.depth)
            copy_block(
                grad_query.starting_at(task.first + offset),
                sums.transposed(),
                rows,
                problem.features,
            )

    def _load_gradients(self, task: Task) -> None:
        problem, tile, columns = self.problem, self.tile, self.problem.value_features
        queries, grad, out = (
            head_of(array, task.batch, task.head).starting_at(task.first)
            for array in (problem.query, self.grad, problem.out)
        )
        copy_block(self.query_rows, queries, task.length, problem.features)
        copy_block(self.grad_rows, grad, task.length, columns)
        for offset, rows in self.panels(task):
            grads = self.grad_rows.starting_at(offset)
            panel = self.panel(self.grads, offset, self.value_depth)
            copy_block(panel, grads.transposed(), columns, rows)
            copy_block(self.outputs, out.starting_at(offset), rows, columns)
            for row in loop(rows):
                total = Var(0, tile.type.vector(tile.lanes))
                for column, mask in vectors(columns, tile.lanes):
                    x, y = (m.at(row, column).load(tile.lanes, mask) for m in (grads, self.outputs))
                    total.value = fma(x, y, total.value)
                self.baselines[offset + row] = reduce_sum(total.value)

    def _load_softmax(self, task: Task) -> Value:
        """Take the peaks and totals from the logsumexp, and say whether that was good enough."""
        count, type = padded(task.length, self.tile.width), self.tile.type
        fill(self.totals, count, cast(1, type))
        fill(self.peaks, count, cast(inf, type))
        logsumexp = row_of(self.problem.logsumexp, task.batch, task.head).starting_at(0, task.first)
        copy_block(Matrix.of_rows(self.peaks, 0), logsumexp, index(1), task.length)
        is_usable = Var(True)
        for query in loop(task.length):
            # A NaN would only come out again.
            is_usable.value &= ~(abs(self.peaks[query]) >= _LARGEST_USABLE_LOGSUMEXP)
        with when(~is_usable.value):
            self.start_softmax(task)
        return is_usable.value

    def _differentiate(self, task: Task, span: Span) -> None:
        problem, tile, offset = self.problem, self.tile, span.offset
        weights, slopes = self.scores, self.slopes
        grads = self.panel(self.grads, offset, self.value_depth)
        tile.multiply(
            slopes, self.values.starting_at(span.first), grads, span.length, problem.value_features
        )
        peaks, baselines = tile.load(self.peaks + offset), tile.load(self.baselines + offset)
        factors = self.reciprocal_totals(offset)
        for n, lane in enumerate(tile.offsets):
            for row in loop(span.length):
                to_weight, to_slope = weights.at(row, lane), slopes.at(row, lane)
                weight = math.softmax_weight(to_weight.load(tile.lanes) - peaks[n]) * factors[n]
                to_weight.store(weight)
                to_slope.store(weight * problem.scale * (to_slope.load(tile.lanes) - baselines[n]))
        tile.pad(weights, span.length, 0)
        tile.pad(slopes, span.length, 0)

        def keep(vector: int, old: Value) -> Value:
            return old

        keys, sums = (
            self.finite_keys.starting_at(span.first),
            self.panel(self.of_queries, offset, self.depth),
        )
        tile.multiply(sums, keys.transposed(), slopes, problem.features, span.length, keep)
        queries = math.minimum(task.length - offset, tile.width)
        for sums, left, right in (
            (self.of_keys, slopes, self.query_rows),
            (self.of_values, weights, self.grad_rows),
        ):
            for column in loop(0, sums.row_stride, tile.width):
                target = sums.starting_at(span.block + span.first, column)
                tile.multiply(
                    target, left, right.starting_at(offset, column), span.length, queries, keep
                )


@kernel
def backward_kernel(dtype: DType, mask_dtype: DType | None) -> None:
    """`run(*the forward kernel's arguments, grad, grad_query, grad_key, grad_value)`."""
    problem = Problem(dtype, mask_dtype, writes=False)
    grad = array_arg("grad", dtype, 4)
    require_shape(grad, *problem.out.shape)
    results = [
        array_arg(f"grad_{name}", dtype, 4, writable=True) for name in ("query", "key", "value")
    ]
    for result, operand in zip(results, (problem.query, problem.key, problem.value), strict=True):
        require_shape(result, *operand.shape)
    tile = Tile.for_target(problem.type)
    size = padded(math.clamp(problem.queries, 1, _MOST_QUERIES), tile.width)
    grain = _GRAIN // (problem.group * problem.queries * problem.work) + 1
    release_gil(problem.queries * problem.work > 16 * _GRAIN)  # even for a single task
    for start, stop in parallel_ranges(problem.batch * problem.key_heads, grain):
        worker = _Backward(problem, tile, size, grad)
        for number in loop(start, stop):
            batch, key_head = number // problem.key_heads, number % problem.key_heads
            worker.start_head()
            for head in loop(key_head * problem.group, (key_head + 1) * problem.group):
                for first in loop(0, problem.queries, size):
                    task = Task(batch, head, first, math.minimum(problem.queries - first, size))
                    worker.run(task, head_of(results[0], batch, head))
            for result, sums in zip(results[1:], (worker.of_keys, worker.of_values), strict=True):
                copy_block(head_of(result, batch, key_head), sums, *result.shape[2:])
