"""Cross-entropy from logits, without storing the log-probabilities."""

from __future__ import annotations

from opweave.kernels.rows import (
    DType,
    exp_below,
    require_shape,
    row_peak,
    row_sum,
    rows_per_task,
)
from opweave.native import (
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    cast,
    current_target,
    f64,
    i64,
    kernel,
    loop,
    math,
    otherwise,
    parallel,
    require,
    scalar_arg,
    scratch,
    select,
    value_type,
    vectors,
    when,
)

NONE, MEAN, SUM = range(3)


class _Samples:
    """Declares `logits, targets, [weight], reduction, ignored, losses`, and checks the targets.

    `losses`, or else their gradients, has one element unless the reduction is `NONE`.
    """

    def __init__(self, dtype: DType, target_dtype: DType, weighted: bool, backward: bool) -> None:
        self.logits = array_arg("logits", dtype, 2, contiguous=True)
        self.count, self.classes = self.logits.shape
        self.targets = array_arg("targets", target_dtype, 1)
        self.weights = array_arg("weight", dtype, 1) if weighted else None
        self.reduction, self.ignored = scalar_arg("reduction", i64), scalar_arg("ignored", i64)
        self.losses = array_arg("losses", dtype, 1, writable=not backward)
        require_shape(self.targets, self.count)
        require_shape(self.losses, select(self.reduction == NONE, self.count, 1))
        if self.weights is not None:
            require_shape(self.weights, self.classes)
        total = Var(0.0, f64)
        for row in loop(self.count):
            target = self.target(row)
            with when(target != self.ignored):
                is_inside = (target >= 0) & (target < self.classes)
                require(is_inside, "a target is out of bounds", IndexError)
                total.value += self.weight(target)
        self.total = total.value
        self.divisor = select(self.reduction == MEAN, self.total, 1.0)

    def target(self, row: Value) -> Value:
        return cast(self.targets.at(row).load(), i64)

    def weight(self, target: Value) -> Value:
        return cast(1.0 if self.weights is None else self.weights.at(target).load(), f64)


def _peak_and_total(x: Pointer, length: Value, weights: Pointer | None) -> tuple[Value, Value]:
    """The largest of a row, and the sum of the exponentials below it, which go to `weights`."""
    type, lanes = value_type(x.dtype), current_target().lanes(x.dtype)
    peak = row_peak(length, type, lambda index, mask: (x + index).load(lanes, mask))

    def weight(index: Value, mask: Value | None) -> Value:
        values = exp_below((x + index).load(lanes, mask), peak)
        if weights is not None:
            (weights + index).store(values, mask)
        return values

    return peak, row_sum(length, type, weight)


@kernel
def cross_entropy_kernel(dtype: DType, target_dtype: DType, weighted: bool) -> None:
    """`run(logits, targets, [weight], reduction, ignored, losses, total_weight)`."""
    samples = _Samples(dtype, target_dtype, weighted, False)
    total_weight = array_arg("total_weight", dtype, 1, writable=True)
    require_shape(total_weight, 1)
    losses = scratch(f64, samples.count)
    for row in parallel(samples.count, rows_per_task(samples.classes + 64)):
        x, target = samples.logits.at(row), samples.target(row)
        losses[row] = 0.0
        with when(target != samples.ignored):
            peak, total = _peak_and_total(x, samples.classes, None)
            losses[row] = -samples.weight(target) * cast(x[target] - peak - math.log(total), f64)
    with when(samples.reduction == NONE):
        for row in loop(samples.count):
            samples.losses.at(row).store(losses[row])
        total_weight.data.store(cast(0.0, f64))
    with otherwise():
        loss = Var(0.0, f64)
        for row in loop(samples.count):
            loss.value += losses[row]
        samples.losses.data.store(loss.value / samples.divisor)
        total_weight.data.store(samples.total)


@kernel
def cross_entropy_backward_kernel(dtype: DType, target_dtype: DType, weighted: bool) -> None:
    """`run(logits, targets, [weight], reduction, ignored, grad, out)`."""
    samples = _Samples(dtype, target_dtype, weighted, True)
    out = array_arg("out", dtype, 2, writable=True, contiguous=True)
    require_shape(out, *samples.logits.shape)
    type, lanes, length = value_type(dtype), current_target().lanes(dtype), samples.classes
    keeps_weights = dtype.itemsize >= 4  # 16 bits would round them twice
    for row in parallel(samples.count, rows_per_task(length + 64)):
        x, written, target = samples.logits.at(row), out.at(row), samples.target(row)
        with when(target == samples.ignored):
            for index, mask in vectors(length, lanes):
                (written + index).store(broadcast(cast(0, type), lanes), mask)
        with otherwise():
            grad = samples.losses.at(select(samples.reduction == NONE, row, 0)).load()
            slope = cast(samples.weight(target) * (cast(grad, f64) / samples.divisor), type)
            peak, total = _peak_and_total(x, length, written if keeps_weights else None)
            for index, mask in vectors(length, lanes):
                values = ((written if keeps_weights else x) + index).load(lanes, mask)
                weights = values if keeps_weights else exp_below(values, peak)
                (written + index).store(weights * (slope / total), mask)
            written[target] = (exp_below(x[target], peak) / total - 1) * slope


def row_reduction(reduction: int, rank: int) -> int:
    """The reduction for logits of this rank as rows: a lone row's loss counts as a sum."""
    return SUM if reduction == NONE and rank == 1 else reduction
