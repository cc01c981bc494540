"""Flash attention: blocks of keys pass by panels of queries, which keep a running softmax."""

from __future__ import annotations

from math import inf

from opweave.kernels.attention.problem import Matrix, Problem, copy_matrix, head_of
from opweave.kernels.attention.tiles import (
    KEY_BLOCK,
    Scorer,
    Span,
    Tile,
    fill,
    round_up,
    transpose_into,
    zeroed,
)
from opweave.kernels.rows import DType, exp_below, larger, tree
from opweave.native import (
    Pointer,
    Value,
    Var,
    cast,
    kernel,
    loop,
    loop_while,
    math,
    otherwise,
    parallel_ranges,
    scratch,
    select,
    thread_count,
    when,
)

_MOST_QUERIES = 384  # of one task: they share the cost of packing each block of keys
_GRAIN = 1 << 19  # multiply-adds


class _Worker:
    """One thread's memory, and the steps of a task: some queries of one head."""

    def __init__(self, problem: Problem, tile: Tile, queries: Value) -> None:
        self.problem, self.tile, self.scorer = problem, tile, Scorer(problem, tile)
        type = tile.type
        self.depth = tile.padded(problem.features)
        self.value_depth = tile.padded(problem.value_features)
        rows = KEY_BLOCK + tile.rows
        self.keys = Matrix(zeroed(type, rows * self.depth), self.depth)
        self.values = Matrix(zeroed(type, rows * self.value_depth), self.value_depth)
        widest = math.maximum(self.depth, self.value_depth)
        self.staging = Matrix(zeroed(type, tile.width * widest), widest)
        self.queries = scratch(type, queries * self.depth)
        self.sums = scratch(type, queries * self.value_depth)
        self.peaks, self.totals = scratch(type, queries), scratch(type, queries)

    def _panel(self, memory: Pointer, offset: Value, depth: Value) -> Matrix:
        return Matrix(memory + offset * depth, self.tile.width)

    def load_queries(self, source: Matrix, count: Value) -> None:
        problem, tile = self.problem, self.tile
        for offset in loop(0, count, tile.width):
            rows = math.minimum(count - offset, tile.width)
            panel = self._panel(self.queries, offset, self.depth)
            copy_matrix(self.staging, source.moved(offset), rows, problem.features)
            transpose_into(panel, self.staging, tile.width, problem.features)
            for row in loop(problem.features):
                tile.store(panel.at(row), [x * problem.scale for x in tile.load(panel.at(row))])

    def attend(
        self, batch: Value, head: Value, first: Value, count: Value, threshold: Value
    ) -> None:
        problem, tile = self.problem, self.tile
        padded, zero = round_up(count, tile.width), cast(0, tile.type)
        fill(self.sums, padded * self.value_depth, zero)
        fill(self.totals, padded, zero)
        fill(self.peaks, padded, cast(problem.lowest, tile.type))
        keys, values = (
            head_of(a, batch, head // problem.group) for a in (problem.key, problem.value)
        )
        visible = select(problem.causal, math.minimum(first + count, problem.keys), problem.keys)
        for key in loop(0, visible, KEY_BLOCK):
            is_packed = Var(False)
            for offset in loop(0, count, tile.width):
                for span in self.scorer.spans(batch, head, first + offset, key, threshold):
                    with when(~is_packed.value):
                        rows = math.minimum(visible - key, KEY_BLOCK)
                        copy_matrix(self.keys, keys.moved(key), rows, problem.features)
                        copy_matrix(self.values, values.moved(key), rows, problem.value_features)
                        is_packed.value = True
                    with when(count - offset > tile.lanes):
                        self._absorb(tile, span, offset)
                    with otherwise():
                        self._absorb(tile._replace(vectors=1), span, offset)

    def _absorb(self, tile: Tile, span: Span, offset: Value) -> None:
        """Add a span of keys to the running softmax of the panel at `offset`."""
        queries = self._panel(self.queries, offset, self.depth)
        scores = self.scorer.compute(tile, span, self.keys, queries)
        earlier = tile.load(self.peaks + offset)
        peaks = [Var(peak) for peak in earlier]
        for first in loop(0, span.length, tile.rows):
            rows = [tile.load(scores.at(first + row)) for row in range(tile.rows)]
            for peak, column in zip(peaks, zip(*rows, strict=True), strict=True):
                peak.value = larger(tree(column, larger), peak.value)
        totals = [Var(0, tile.type.vector(tile.lanes)) for _ in peaks]
        for row in loop(span.length):
            pairs = zip(tile.load(scores.at(row)), peaks, strict=True)
            weights = [exp_below(score, peak.value) for score, peak in pairs]
            tile.store(scores.at(row), weights)
            for total, weight in zip(totals, weights, strict=True):
                total.value += weight
        decays = [exp_below(old, new.value) for old, new in zip(earlier, peaks, strict=True)]
        parts = zip(tile.load(self.totals + offset), decays, totals, strict=True)
        tile.store(self.totals + offset, [old * decay + new.value for old, decay, new in parts])
        tile.store(self.peaks + offset, [peak.value for peak in peaks])
        tile.multiply(
            self._panel(self.sums, offset, self.value_depth),
            self.values.moved(span.first).transposed(),
            scores,
            self.problem.value_features,
            span.length,
            lambda vector, old: old * decays[vector],
        )

    def any_query_saw_nothing(self, count: Value) -> Value:
        found = Var(False)
        for query in loop(count):
            found.value |= self.peaks[query] < self.problem.ordinary
        return found.value

    def store_results(self, batch: Value, head: Value, first: Value, count: Value) -> None:
        problem, tile = self.problem, self.tile
        out = head_of(problem.out, batch, head).moved(first)
        for offset in loop(0, count, tile.width):
            rows = math.minimum(count - offset, tile.width)
            sums = self._panel(self.sums, offset, self.value_depth)
            factors = [select(t == 0, 0, 1 / t) for t in tile.load(self.totals + offset)]
            for row in loop(problem.value_features):
                pairs = zip(tile.load(sums.at(row)), factors, strict=True)
                tile.store(sums.at(row), [x * factor for x, factor in pairs])
            transpose_into(self.staging, sums, problem.value_features, rows)
            copy_matrix(out.moved(offset), self.staging, rows, problem.value_features)
        for offset in loop(0, count, tile.lanes):
            peak, total = ((p + offset).load(tile.lanes) for p in (self.peaks, self.totals))
            (self.peaks + offset).store(select(total == 0, 0, peak + math.log(total)))
        logsumexp = Matrix(
            problem.logsumexp.at(batch, head, first), 0, problem.logsumexp.strides[2]
        )
        copy_matrix(logsumexp, Matrix(self.peaks, 0), 1, count)


@kernel
def forward_kernel(dtype: DType, mask_dtype: DType | None) -> None:
    """`run(query, key, value, [mask], causal, scale, out, logsumexp)`."""
    problem = Problem(dtype, mask_dtype)
    tile = Tile.for_target(problem.type)
    heads = problem.batch * problem.heads
    wanted = math.maximum(problem.queries // _MOST_QUERIES, (thread_count() - 1) * 4 // heads) + 1
    size = round_up((problem.queries + wanted - 1) // wanted, tile.width)
    parts = round_up(problem.queries, size) // size
    work = size * (problem.keys + 16) * (problem.features + problem.value_features + 16)
    for start, stop in parallel_ranges(heads * parts, _GRAIN // work + 1):
        worker = _Worker(problem, tile, size)
        for task in loop(start, stop):
            batch, head = task // parts // problem.heads, task // parts % problem.heads
            first = (parts - 1 - task % parts) * size  # under a causal mask, the longest first
            count = math.minimum(problem.queries - first, size)
            worker.load_queries(head_of(problem.query, batch, head).moved(first), count)
            threshold, pending = Var(problem.negligible, tile.type), Var(True)
            with loop_while(lambda: pending.value):  # noqa: B023
                worker.attend(batch, head, first, count, threshold.value)
                pending.value = False
                if mask_dtype is not None and mask_dtype.kind != "b":
                    # A query that has only hugely negative scores still averages over them.
                    pending.value = (threshold.value > -inf) & worker.any_query_saw_nothing(count)
                    threshold.value = -inf
            worker.store_results(batch, head, first, count)
