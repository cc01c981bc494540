import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, NUMBERS, REALS, Entry, T, always, call
from tests.operators.table.reductions import ORDERED, WITH_NAN, ZEROS, widening


def sort(x, dim=-1, descending=False, stable=False):
    if not x.ndim:
        return x, 0
    keys = np.nan_to_num(x.astype(float), nan=1e300)
    indices = np.argsort(-keys if descending else keys, dim, kind="stable")
    return np.take_along_axis(x, indices, dim), indices


def topk(x, k, dim=-1, largest=True):
    return [np.take(each, range(k), dim) if x.ndim else each for each in sort(x, dim, largest)]


def running(function):
    return lambda x, dim: function(x, dim).reshape(x.shape)


def diff(x, n=1, dim=-1, **ends):
    return np.diff(x, n, dim, **ends)


SORTS = [
    call(T(3, 4)),
    call(T(2, 5, 3), 1, True),
    call(T(20, 20), dim=0, descending=True, stable=True),
    call(T(0, 3)),
    call(T()),
]
STABLE = [call(T(3, 4), stable=True), call(T(20, 20), dim=0, descending=True, stable=True)]
UNORDERED = [(RuntimeError, call(T(3, dtype=torch.complex64))), (IndexError, call(T(3), 1))]
SCANS = [call(T(3, 4), 1), call(T(5, 2), -2), call(T(), 0), call(T(0, 3), 0), *ZEROS]

ENTRIES = [
    Entry("sort", sort, SORTS, ORDERED, errors=UNORDERED),
    Entry("sort", sort, [call(WITH_NAN), call(WITH_NAN, descending=True)], (torch.float32,)),
    Entry("argsort", lambda *a, **k: sort(*a, **k)[1], STABLE, ORDERED, always(torch.int64)),
    Entry("Tensor.argsort", lambda *a, **k: sort(*a, **k)[1], SORTS, REALS, always(torch.int64)),
    Entry("msort", lambda x: np.sort(x, 0), [call(T(4, 3))], ORDERED),
    Entry(
        "topk",
        topk,
        [
            call(T(3, 5), 2),
            call(T(600, 2), 3, 0, False),
            call(T(700), 9),
            call(T(3), 0),
            call(T(), 1),
        ],
        REALS,
        errors=[(RuntimeError, call(T(3), 4)), (RuntimeError, call(T(3), -1))],
    ),
    Entry("cumsum", running(np.cumsum), SCANS, EVERYTHING, widening, [(IndexError, call(T(3), 1))]),
    Entry("cumprod", running(np.cumprod), SCANS, NUMBERS, widening),
    Entry(
        "equal",
        np.array_equal,
        [call(T(3), T(3)), call(T(2, 1), T(2)), call(T(values=[1, 2]), T(values=[1, 2]))],
        EVERYTHING,
        orders=0,
        needs_data=True,
    ),
    Entry(
        "isin",
        np.isin,
        [call(T(3, 4), T(2)), call(T(90), T(60), invert=True), call(T(4), 1), call(2, T(5))],
        REALS,
        always(torch.bool),
    ),
    Entry(
        "diff",
        diff,
        [
            call(T(3, 4)),
            call(T(5, 2), 2, 0),
            call(T(3), 7),
            call(T(2, 3), prepend=T(2, 1), append=T(2, 2)),
        ],
        EVERYTHING,
        errors=[(RuntimeError, call(T())), (RuntimeError, call(T(3), -1))],
    ),
]
