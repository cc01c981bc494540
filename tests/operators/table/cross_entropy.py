import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call
from tests.operators.table.softmax import log_softmax


def targets(values):
    return T(values=values, dtype=torch.int64)


WEIGHT = T(3, low=0.5, grad=False)
ROWS = [
    call(T(4, 3), targets([2, 0, -100, 2])),
    *(call(T(4, 3), targets([2, 1, 0, 2]), WEIGHT, reduction, 1) for reduction in range(3)),
    call(T(3), targets(2), WEIGHT, 0),
    call(T(2, 37), T(values=[36, 0], dtype=torch.uint8)),
    call(T(0, 3), targets([]), None, 2),
]
POSITIONS = [
    call(T(2, 3, 2), targets([[0, -100], [2, 1]]), WEIGHT, reduction) for reduction in range(3)
]
SMOOTHED = [call(*each.args, label_smoothing=0.2) for each in (*ROWS, *POSITIONS)]
PROBABILITIES = [
    call(T(4, 3), T(4, 3, low=0, high=1)),
    call(T(3), T(3, low=0, high=1), WEIGHT, 2),
    call(T(2, 3, 2), T(2, 3, 2, low=0, high=1), WEIGHT, 0, label_smoothing=0.3),
]
ERRORS = [
    (IndexError, call(T(2, 3), targets([0, 3]))),
    (IndexError, call(T(2, 3), targets([-1, 0]))),
    (RuntimeError, call(T(2, 3), T(values=[0, 1], dtype=torch.int32))),
    (RuntimeError, call(T(2, 3), targets([0, 1]), T(2))),
    (RuntimeError, call(T(2, 3), targets([0, 1]), None, 3)),
]
BATCH_ERRORS = [
    (ValueError, call(T(2, 3), targets([0, 1, 2]))),
    (RuntimeError, call(T(2, 3, 2), targets([[0], [1]]))),
]


def nll_loss(logs, target, weight=None, reduction=1, ignore_index=-100, label_smoothing=0):
    logs = np.moveaxis(logs, min(logs.ndim - 1, 1), -1)
    classes = logs.shape[-1]
    weight = np.ones(classes) if weight is None else weight
    if target.dtype.kind == "f":
        shares, counts = np.moveaxis(target, min(target.ndim - 1, 1), -1), 1
        total = logs.size / classes
    else:
        shares, counts = target[..., None] == np.arange(classes), target != ignore_index
        total = (shares @ weight * counts).sum()
    shares = shares * (1 - label_smoothing) + label_smoothing / classes
    losses = -(logs * shares) @ weight * counts
    return (losses, losses.sum() / total, losses.sum())[reduction]


def cross_entropy(logits, *args, **kwargs):
    return nll_loss(log_softmax(logits, min(logits.ndim - 1, 1)), *args, **kwargs)


ENTRIES = [
    Entry("ops.aten.nll_loss", nll_loss, ROWS, errors=ERRORS),
    Entry("ops.aten.nll_loss_nd", nll_loss, POSITIONS, errors=[*ERRORS, *BATCH_ERRORS]),
    Entry(
        "ops.aten.cross_entropy_loss",
        cross_entropy,
        [*ROWS, *POSITIONS, *SMOOTHED, *PROBABILITIES],
        errors=[
            *ERRORS,
            *BATCH_ERRORS,
            (IndexError, call(T(2, 3), targets([0, 3]), label_smoothing=0.1)),
            (RuntimeError, call(T(2, 3), targets([0, 1]), label_smoothing=1.5)),
            (RuntimeError, call(T(2, 3), T(2, 3, dtype=torch.int64))),
            (RuntimeError, call(T(2, 3), T(2, 3), ignore_index=1)),
        ],
    ),
]
