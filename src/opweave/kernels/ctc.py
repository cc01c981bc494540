"""Connectionist temporal classification: sums over all alignments of a target, in log space."""

from __future__ import annotations

from math import inf

import numpy as np

from opweave.kernels.rows import DType, require_shape
from opweave.native import (
    Pointer,
    Value,
    Var,
    array_arg,
    cast,
    f64,
    kernel,
    loop,
    math,
    parallel,
    require,
    scratch,
    select,
    when,
)


def _log_sum(*terms: Value) -> Value:
    peak = math.maximum(math.maximum(terms[0], terms[1]), terms[-1])
    peak = select(peak == -inf, 0.0, peak)
    return math.log(sum(math.exp(term - peak) for term in terms)) + peak


@kernel
def ctc_kernel(dtype: DType, with_shares: bool) -> None:
    """`run(losses, scores, labels, lengths, [shares])`.

    A row of `labels` is a target with a blank around each symbol. `lengths` holds each sample's
    number of steps and of labels. `shares` starts as zeros and gets the chance of each class at
    each step, given the target.
    """
    losses = array_arg("losses", dtype, 1, writable=True)
    scores = array_arg("scores", dtype, 3)
    labels = array_arg("labels", np.int64, 2, contiguous=True)
    lengths = array_arg("lengths", np.int64, 2, contiguous=True)
    longest, samples, classes = scores.shape
    require_shape(losses, samples)
    require_shape(labels, samples, labels.shape[1])
    require_shape(lengths, samples, 2)
    if with_shares:
        shares = array_arg("shares", dtype, 3, writable=True)
        require_shape(shares, *scores.shape)
    for sample in parallel(samples):
        steps, count, label = lengths.at(sample)[0], lengths.at(sample)[1], labels.at(sample)
        fits = (steps >= 0) & (steps <= longest) & (count > 0) & (count <= labels.shape[1])
        require(fits, "a length is out of range", RuntimeError)
        for at in loop(count):
            require((label[at] >= 0) & (label[at] < classes), "a target is no class", RuntimeError)

        def arriving(
            row: Pointer, at: Value, way: int, label: Pointer = label, count: Value = count
        ) -> Value:
            """The paths into a label: staying, moving on, or skipping a blank."""
            near, far = at - way, at - 2 * way
            has_near, has_far = (near >= 0) & (near < count), (far >= 0) & (far < count)
            skips = has_far & ((label + far).load(1, has_far) != label[at])
            return _log_sum(
                row[at], (row + near).load(1, has_near, -inf), (row + far).load(1, skips, -inf)
            )

        # Row 0 is before the first step, and two more rows serve the way back.
        forward = scratch(f64, (steps + 3) * count)
        for at in loop(count):
            forward[at] = select(at == 0, 0.0, -inf)
        for step in loop(steps):
            row = forward + step * count
            for at in loop(count):
                row[count + at] = arriving(row, at, 1) + scores.at(step, sample, label[at]).load()
        end = forward + (steps + 1) * count
        total = _log_sum(end[-1], (end - 2).load(1, count > 1, -inf))
        losses.at(sample).store(-total)
        if not with_shares:
            continue
        later, current = Var(end), Var(end + count)
        for at in loop(count):
            end[at] = select(at == count - 1, 0.0, -inf)
        with when(total != -inf):
            for step in loop(steps - 1, -1, -1):
                for at in loop(count):
                    rest = arriving(later.value, at, -1)
                    current.value[at] = rest + cast(scores.at(step, sample, label[at]).load(), f64)
                    place = shares.at(step, sample, label[at])
                    place.store(
                        place.load() + math.exp(forward[(step + 1) * count + at] + rest - total)
                    )
                later.value, current.value = current.value, later.value


def alignments(
    scores: np.ndarray, labels: np.ndarray, lengths: np.ndarray, *, with_shares: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's loss and, if asked for, minus its gradient."""
    losses = np.empty(scores.shape[1], scores.dtype)
    shares = np.zeros(scores.shape if with_shares else 0, scores.dtype)
    ctc_kernel(scores.dtype, with_shares)(losses, scores, labels, lengths, *[shares] * with_shares)
    return losses, shares
