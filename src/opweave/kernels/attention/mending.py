"""Keeps a NaN or an infinity in a hidden key from reaching a query's output.

The fast loops skip hidden keys only in runs, and give the rest a weight of zero, which makes NaN
of such a number. So an output with a NaN is computed again, from the keys that its query sees.
"""

from __future__ import annotations

from math import inf

from opweave.kernels.attention.problem import Problem, head_of
from opweave.kernels.attention.tiles import fill
from opweave.kernels.matmul.packing import Matrix, copy_block, index
from opweave.kernels.rows import exp_below, larger
from opweave.native import (
    Value,
    Var,
    cast,
    check_interrupt,
    fma,
    loop,
    loop_while,
    math,
    reduce_max,
    require,
    scratch,
    select,
    vectors,
    when,
)


class Mender:
    """One thread's memory for one query."""

    def __init__(self, problem: Problem) -> None:
        self.problem, out = problem, problem.out
        require((out.strides[3] == 1) | (out.shape[3] <= 1), "output features must be adjacent")
        self.sums = scratch(problem.type, problem.value_features + problem.lanes)

    def mend(self, batch: Value, head: Value, first: Value, count: Value) -> None:
        """Look at the outputs of `count` queries from `first` on."""
        problem, lanes = self.problem, self.problem.lanes
        for query in loop(first, first + count):
            out, total = problem.out.at(batch, head, query), Var(0, problem.type.vector(lanes))
            for feature, mask in vectors(problem.value_features, lanes):
                total.value += abs((out + feature).load(lanes, mask))
            with when(reduce_max(math.isnan(total.value))):
                check_interrupt()
                self._attend(batch, head, query)

    def _bias(self, batch: Value, head: Value, query: Value, key: Value) -> Value:
        if self.problem.mask is None:
            return cast(0, self.problem.type)
        mask = self.problem.mask.at(batch, head, query, key).load()
        if mask.type.kind == "b":
            return select(mask, cast(0, self.problem.type), -inf)
        return cast(mask, self.problem.type)

    def _attend(self, batch: Value, head: Value, query: Value) -> None:
        problem, sums, type = self.problem, self.sums, self.problem.type
        row, count = head_of(problem.query, batch, head), problem.visible_keys(query + 1)
        keys, values = (
            head_of(each, batch, head // problem.group) for each in (problem.key, problem.value)
        )
        highest = Var(-inf, type)
        for key in loop(count):
            highest.value = larger(self._bias(batch, head, query, key), highest.value)
        # A query whose mask is hugely negative throughout still averages over its keys.
        hides = select(highest.value > problem.negligible, cast(problem.negligible, type), -inf)
        fill(sums, problem.value_features, cast(0, type))
        peak, total, place = Var(problem.lowest, type), Var(0, type), Var(0)
        # Once a score is NaN the output stays as it is, so a run that has diverged is no slower.
        with loop_while(lambda: (place.value < count) & ~math.isnan(total.value)):
            key = place.value
            bias = self._bias(batch, head, query, key)
            with when(~(bias <= hides)):
                product = Var(0, type)
                for feature in loop(problem.features):
                    factors = row.at(query, feature).load(), keys.at(key, feature).load()
                    product.value = fma(*factors, product.value)
                score = product.value * problem.scale + bias
                raised = larger(score, peak.value)
                decay, weight = exp_below(peak.value, raised), exp_below(score, raised)
                for feature in loop(problem.value_features):
                    value = values.at(key, feature).load()
                    sums[feature] = fma(value, weight, sums[feature] * decay)
                peak.value, total.value = raised, total.value * decay + weight
            place.value = key + 1
        with when(~math.isnan(total.value)):
            is_blind = total.value == 0
            for feature in loop(problem.value_features):
                sums[feature] = select(is_blind, 0, sums[feature] / total.value)
            out = head_of(problem.out, batch, head).starting_at(query)
            copy_block(out, Matrix.of_rows(sums, 0), index(1), problem.value_features)
            logsumexp = select(is_blind, 0, peak.value + math.log(total.value))
            problem.logsumexp.at(batch, head, query).store(logsumexp)
