"""The random operators where they leave nothing to chance. test_random.py has the rest."""

import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

ENTRIES = [
    Entry("ops.aten.bernoulli", lambda p: p, [call(T(values=[[0, 1], [1, 1]], grad=False))]),
    Entry(
        "ops.aten.normal",
        lambda mean, std: mean + std,
        [call(T(2, 3, grad=False), 0.0), call(T(2, 1, grad=False), T(values=[0, 0], grad=False))],
        errors=[(RuntimeError, call(T(2), T(values=[1, -1])))],
        orders=0,
    ),
    Entry(
        "rrelu",
        lambda x, lower, upper, training: np.where(x > 0, x, x * (lower + upper) / 2),
        [call(T(2, 3), 0.1, 0.3, False), call(T(2, 3), 0.25, 0.25, True)],
        errors=[(RuntimeError, call(T(2), 0.3, 0.1))],
    ),
    Entry(
        "ops.aten.native_dropout_backward",
        lambda grad, mask, scale: grad * mask * scale,
        [call(T(2, 3), T(2, 3, dtype=torch.bool), 2.0)],
    ),
]
