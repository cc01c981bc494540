import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

CALLS = [call(T(3, 40), -1), call(T(2, 5, 3), 1), call(T(), 0), call(T(2, 0), 1)]
ERRORS = [(IndexError, call(T(3), 1)), (NotImplementedError, call(T(3, dtype=torch.int64), 0))]


def total(x, dim):
    return x.sum(dim if x.ndim else None, keepdims=True)


def softmax(x, dim, dtype=None):
    return np.exp(x) / total(np.exp(x), dim)


def log_softmax(x, dim):
    return x - np.log(total(np.exp(x), dim))


ENTRIES = [
    Entry("softmax", softmax, CALLS, errors=ERRORS),
    Entry("log_softmax", log_softmax, CALLS, errors=ERRORS),
    Entry(
        "Tensor.softmax",
        softmax,
        [call(T(3, 4), 0, dtype=torch.float64)],
        (torch.float32, torch.int64),
        result=lambda _: torch.float64,
    ),
    Entry(
        "_safe_softmax",
        lambda x, dim: np.nan_to_num(softmax(x, dim)),
        [*CALLS, call(T(values=[[-np.inf, -np.inf], [1, -np.inf]], grad=False), 1)],
        errors=ERRORS,
    ),
]
