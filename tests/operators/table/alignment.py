import itertools

import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call


def by_enumeration(log_probs, targets, frames, lengths, blank=0, reduction="mean", **options):
    rows = np.split(targets, np.cumsum(lengths)) if targets.ndim == 1 else targets
    losses = []
    for sample, (count, length) in enumerate(zip(frames, lengths, strict=True)):
        total = sum(
            np.exp(log_probs[range(count), sample, path].sum())
            for path in itertools.product(range(log_probs.shape[2]), repeat=count)
            if [label for label, _ in itertools.groupby(path) if label != blank]
            == list(rows[sample][:length])
        )
        losses.append(-np.log(total) if total else 0.0 if options["zero_infinity"] else np.inf)
    return np.mean(losses / np.maximum(lengths, 1)) if reduction == "mean" else np.array(losses)


def labels(*values):
    return T(values=values, dtype=torch.int64)


SCORES = T(4, 2, 3, low=-2, high=-0.5)
ENTRIES = [
    Entry(
        "nn.functional.ctc_loss",
        by_enumeration,
        [
            call(SCORES, labels([1, 1], [2, 0]), (4, 3), (2, 1)),
            call(SCORES, labels(0, 1), (4, 2), (2, 0), blank=2, reduction="none"),
            call(SCORES, labels([1, 1], [2, 1]), (2, 3), (2, 2), zero_infinity=True),
        ],
        (torch.float32, torch.float64),
        errors=[(RuntimeError, call(SCORES, labels(1, 2), (5, 4), (1, 1)))],
        orders=1,
    )
]
