"""Flash attention: blocks of keys pass by panels of queries, which keep a running softmax."""

from __future__ import annotations

from math import inf

from opweave.kernels.attention.mending import Mender
from opweave.kernels.attention.problem import Problem, head_of, row_of
from opweave.kernels.attention.tiles import Tile, fill
from opweave.kernels.attention.worker import Span, Task, Worker
from opweave.kernels.matmul.packing import Matrix, copy_block, index, padded
from opweave.kernels.rows import DType
from opweave.native import (
    Value,
    Var,
    cast,
    kernel,
    loop,
    loop_while,
    math,
    otherwise,
    parallel_ranges,
    release_gil,
    scratch,
    select,
    thread_count,
    when,
)

_MOST_QUERIES = 384  # of one task: they share the cost of packing each block of keys
_GRAIN = 1 << 19  # multiply-adds


class _Forward(Worker):
    def __init__(self, problem: Problem, tile: Tile, capacity: Value) -> None:
        super().__init__(problem, tile, capacity)
        self.sums = scratch(tile.type, capacity * self.value_depth)
        self.mender = Mender(problem)

    def run(self, task: Task) -> None:
        problem = self.problem
        self.load_queries(task)
        threshold, pending = Var(problem.negligible, problem.type), Var(True)
        with loop_while(lambda: pending.value):
            self._attend(task, threshold.value)
            pending.value = False
            if problem.mask is not None and problem.mask.data.dtype.kind != "b":
                # A query that has only hugely negative scores still averages over them.
                for query in loop(select(threshold.value > -inf, task.length, 0)):
                    pending.value |= self.peaks[query] < problem.ordinary
                threshold.value = -inf
        self._store_results(task)
        self.mender.mend(*task)

    def _attend(self, task: Task, threshold: Value) -> None:
        tile = self.tile
        fill(self.sums, padded(task.length, tile.width) * self.value_depth, cast(0, tile.type))
        self.start_softmax(task)
        for span in self.spans(task, threshold):
            with when(task.length - span.offset > tile.lanes):
                self._absorb(tile, task, span)
            with otherwise():
                self._absorb(tile._replace(vectors=1), task, span)

    def _absorb(self, tile: Tile, task: Task, span: Span) -> None:
        self.score(tile, task, span)
        decays = self.advance_softmax(tile, span)
        tile.multiply(
            self.panel(self.sums, span.offset, self.value_depth),
            self.values.starting_at(span.first).transposed(),
            self.scores,
            self.problem.value_features,
            span.length,
            lambda vector, old: old * decays[vector],
        )

    def _store_results(self, task: Task) -> None:
        problem, tile = self.problem, self.tile
        out = head_of(problem.out, task.batch, task.head).starting_at(task.first)
        for offset, rows in self.panels(task):
            sums = self.panel(self.sums, offset, self.value_depth)
            factors = self.reciprocal_totals(offset)
            for row in loop(problem.value_features):
                pairs = zip(tile.load(sums.at(row)), factors, strict=True)
                tile.store(sums.at(row), [x * factor for x, factor in pairs])
            copy_block(out.starting_at(offset), sums.transposed(), rows, problem.value_features)
        for offset in loop(0, task.length, tile.lanes):
            peak, total = ((p + offset).load(tile.lanes) for p in (self.peaks, self.totals))
            (self.peaks + offset).store(select(total == 0, 0, peak + math.log(total)))
        logsumexp = row_of(problem.logsumexp, task.batch, task.head).starting_at(0, task.first)
        copy_block(logsumexp, Matrix.of_rows(self.peaks, 0), index(1), task.length)


@kernel
def forward_kernel(dtype: DType, mask_dtype: DType | None) -> None:
    """`run(query, key, value, [mask], causal, scale, out, logsumexp)`."""
    problem = Problem(dtype, mask_dtype)
    tile = Tile.for_target(problem.type)
    heads = problem.batch * problem.heads
    wanted = math.maximum(problem.queries // _MOST_QUERIES, (thread_count() - 1) * 4 // heads) + 1
    size = padded((problem.queries + wanted - 1) // wanted, tile.width)
    parts = padded(problem.queries, size) // size
    release_gil(problem.queries * problem.work > 16 * _GRAIN)  # even for a single task
    for start, stop in parallel_ranges(heads * parts, _GRAIN // (size * problem.work) + 1):
        worker = _Forward(problem, tile, size)
        for number in loop(start, stop):
            batch, head = number // parts // problem.heads, number // parts % problem.heads
            first = (parts - 1 - number % parts) * size  # under a causal mask, the longest first
            worker.run(Task(batch, head, first, math.minimum(problem.queries - first, size)))
