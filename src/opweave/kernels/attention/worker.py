"""What the forward and backward passes share: packing, masked scores and the running softmax."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from opweave.kernels.attention.problem import Problem, head_of, stage_mask, survey_mask
from opweave.kernels.attention.tiles import FEWEST_ROWS, Tile, fill, prefetch_rows, zeroed
from opweave.kernels.matmul.packing import Matrix, copy_block, index, padded
from opweave.kernels.rows import exp_below, larger, tree
from opweave.native import (
    Pointer,
    Value,
    Var,
    cast,
    check_interrupt,
    first_lanes,
    i64,
    loop,
    math,
    scratch,
    select,
    when,
)

KEY_BLOCK = 64


class Task(NamedTuple):
    """`length` queries of one head, from `first` on."""

    batch: Value
    head: Value
    first: Value
    length: Value


class Span(NamedTuple):
    """The `length` keys from `first` on, in the block at `block`, that a panel of queries sees.

    The panel starts `offset` queries into the task. Bit n of `biased` says whether the nth
    vector of the rows of `bias`, the mask, holds anything but zeros. At `threshold` it hides a key.
    """

    offset: Value
    block: Value
    first: Value
    length: Value
    bias: Matrix | None
    biased: Value
    threshold: Value


class Worker:
    """One thread's memory for tasks of up to `capacity` queries, a multiple of the tile's width."""

    def __init__(self, problem: Problem, tile: Tile, capacity: Value) -> None:
        self.problem, self.tile = problem, tile
        type, rows = tile.type, KEY_BLOCK + FEWEST_ROWS
        self.depth = padded(problem.features, max(FEWEST_ROWS, tile.lanes))
        self.value_depth = padded(problem.value_features, max(FEWEST_ROWS, tile.lanes))
        self.keys = Matrix.of_rows(zeroed(type, rows * self.depth), self.depth)
        self.values = Matrix.of_rows(zeroed(type, rows * self.value_depth), self.value_depth)
        self.scores = Matrix.of_rows(scratch(type, rows * tile.width), tile.width)
        self.queries = scratch(type, capacity * self.depth)
        self.peaks, self.totals = scratch(type, capacity), scratch(type, capacity)
        if problem.mask is not None:
            self.bias = zeroed(type, index(tile.width * KEY_BLOCK))
            self.shifts = Matrix.of_rows(scratch(type, tile.lanes * tile.width), tile.width)

    def panel(self, memory: Pointer, offset: Value, depth: Value) -> Matrix:
        return Matrix.of_rows(memory + offset * depth, self.tile.width)

    def panels(self, task: Task) -> Iterator[tuple[Value, Value]]:
        """The offset of each panel of queries, and how many it holds."""
        for offset in loop(0, task.length, self.tile.width):
            yield offset, math.minimum(task.length - offset, self.tile.width)

    def load_queries(self, task: Task) -> None:
        problem, tile = self.problem, self.tile
        source = head_of(problem.query, task.batch, task.head).starting_at(task.first)
        for offset, rows in self.panels(task):
            panel = self.panel(self.queries, offset, self.depth)
            copy_block(panel, source.starting_at(offset).transposed(), problem.features, rows)
            # Whatever was left in the spare lanes could be subnormal, which is slow.
            used = [first_lanes(rows - lane, tile.lanes) for lane in tile.offsets]
            for row in loop(problem.features):
                pairs = zip(used, tile.load(panel.at(row)), strict=True)
                tile.store(panel.at(row), [select(on, x * problem.scale, 0) for on, x in pairs])

    def spans(self, task: Task, threshold: Value) -> Iterator[Span]:
        """Each pair of a block of keys, packed, and a panel of queries that sees some of them.

        Keys at either end of a block are left out where the mask is at most `threshold`.
        """
        problem = self.problem
        key_head = task.head // problem.group
        keys, values = (head_of(a, task.batch, key_head) for a in (problem.key, problem.value))
        visible = problem.visible_keys(task.first + task.length)
        for block in loop(0, visible, KEY_BLOCK):
            check_interrupt()
            is_packed = Var(False)
            for offset, rows in self.panels(task):
                seen = problem.visible_keys(task.first + offset + rows) - block
                zero = index(0)
                length = math.minimum(seen, KEY_BLOCK)
                span = Span(offset, block, zero, length, None, zero, threshold)
                span = self._masked(task, span, rows)
                with when(span.length > 0):
                    with when(~is_packed.value):
                        count = math.minimum(visible - block, KEY_BLOCK)
                        self.pack(keys.starting_at(block), values.starting_at(block), count)
                        is_packed.value = True
                    self._prefetch(task, span, block + KEY_BLOCK >= visible)
                    yield span

    def pack(self, keys: Matrix, values: Matrix, count: Value) -> None:
        copy_block(self.keys, keys, count, self.problem.features)
        copy_block(self.values, values, count, self.problem.value_features)

    def _prefetch(self, task: Task, span: Span, is_last: Value) -> None:
        """Fetch this panel's share of the next block, or of the next head's first one."""
        problem, width = self.problem, self.tile.width
        share = KEY_BLOCK * width // padded(task.length, width) + 1
        first = select(is_last, 0, span.block + KEY_BLOCK) + span.offset // width * share
        key_head = (task.head + cast(is_last, i64)) // problem.group
        for array in (problem.key, problem.value):
            rows = head_of(array, task.batch, key_head).starting_at(first)
            prefetch_rows(rows, share, array.shape[3], 2)
        with when(is_last):
            for array, head in ((problem.query, task.head + 1), (problem.out, task.head)):
                rows = head_of(array, task.batch, head).starting_at(task.first + span.offset)
                prefetch_rows(rows, width, array.shape[3], 2)

    def _masked(self, task: Task, span: Span, rows: Value) -> Span:
        mask = self.problem.mask
        if mask is None:
            return span
        is_shared = mask.strides[2] == 0
        bias, rows = (
            Matrix.of_rows(self.bias, select(is_shared, 0, KEY_BLOCK)),
            select(is_shared, 1, rows),
        )
        span = span._replace(length=math.maximum(span.length, 0))
        source = head_of(mask, task.batch, task.head).starting_at(
            task.first + span.offset, span.block
        )
        found = [Var(0) for _ in range(3)]
        is_read_in_place = source.column_stride == 1

        def survey(matrix: Matrix) -> None:
            results = survey_mask(matrix, rows, span.length, span.threshold)
            for variable, result in zip(found, results, strict=True):
                variable.value = result

        # Most blocks of most masks hide all or nothing, and need no copy.
        with when(is_read_in_place):
            survey(source)
        with when(~is_read_in_place | (found[2].value != 0) & (found[1].value > 0)):
            stage_mask(bias, source, rows, span.length)
        with when(~is_read_in_place):
            survey(bias)
        first, stop, biased = (each.value for each in found)
        return span._replace(first=first, length=stop - first, bias=bias, biased=biased)

    def score(self, tile: Tile, task: Task, span: Span) -> None:
        """Fill row n of `scores` for key `span.first + n`, and pad to whole tiles with -inf."""
        problem, scores, lanes = self.problem, self.scores, tile.lanes
        queries = self.panel(self.queries, span.offset, self.depth)
        tile.multiply(
            scores, self.keys.starting_at(span.first), queries, span.length, problem.features
        )
        if span.bias is not None:
            for row in loop(0, span.length, lanes):
                column = span.first + row
                with when(span.biased >> column // lanes & 1):
                    bias = span.bias.starting_at(0, column).transposed()
                    copy_block(self.shifts, bias, index(lanes), index(tile.width))
                    for key in loop(lanes):
                        place = scores.at(row + key)
                        pairs = zip(tile.load(place), tile.load(self.shifts.at(key)), strict=True)
                        shifted = [select(y <= span.threshold, -inf, x + y) for x, y in pairs]
                        tile.store(place, shifted)
        with when(problem.causal):
            lead = span.block + span.first - task.first - span.offset
            for row in loop(math.maximum(1 - lead, 0), span.length):
                values = zip(tile.offsets, tile.load(scores.at(row)), strict=True)
                hidden = [select(first_lanes(lead + row - o, lanes), -inf, v) for o, v in values]
                tile.store(scores.at(row), hidden)
        tile.pad(scores, span.length, -inf)

    def start_softmax(self, task: Task) -> None:
        count, type = padded(task.length, self.tile.width), self.tile.type
        fill(self.totals, count, cast(0, type))
        fill(self.peaks, count, cast(self.problem.lowest, type))

    def advance_softmax(self, tile: Tile, span: Span) -> list[Value]:
        """Turn the scores into weights, and give the factors by which earlier ones shrink."""
        scores, earlier = self.scores, tile.load(self.peaks + span.offset)
        peaks = [Var(peak) for peak in earlier]
        for first in loop(0, span.length, FEWEST_ROWS):
            rows = [tile.load(scores.at(first + row)) for row in range(FEWEST_ROWS)]
            for peak, column in zip(peaks, zip(*rows, strict=True), strict=True):
                peak.value = larger(tree(column, larger), peak.value)
        # One vector at a time leaves the registers to the constants of the exponential.
        totals = [Var(0, tile.type.vector(tile.lanes)) for _ in peaks]
        for lane, peak, total in zip(tile.offsets, peaks, totals, strict=True):
            for row in loop(span.length):
                place = scores.at(row, lane)
                place.store(weight := math.softmax_weight(place.load(tile.lanes) - peak.value))
                total.value += weight
        decays = [exp_below(old, new.value) for old, new in zip(earlier, peaks, strict=True)]
        parts = zip(tile.load(self.totals + span.offset), decays, totals, strict=True)
        tile.store(self.totals + span.offset, [old * by + new.value for old, by, new in parts])
        tile.store(self.peaks + span.offset, [peak.value for peak in peaks])
        return decays

    def reciprocal_totals(self, offset: Value) -> list[Value]:
        return [select(total == 0, 0, 1 / total) for total in self.tile.load(self.totals + offset)]
