import itertools

import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

DTYPES = (torch.float32, torch.float64)


def over(x, axes, reduce):
    """Apply `reduce` to the members of each window. `axes` lists the windows of each axis."""
    results = [reduce(x[(..., *np.ix_(*window))]) for window in itertools.product(*axes)]
    return np.stack(results, -1).reshape(*x.shape[: -len(axes)], *map(len, axes))


def slid(x, rank, width, stride, padding, dilation, ceil_mode, fill):
    """The padded input and its windows, cut off at the end of the padding."""
    options = [np.broadcast_to(each, rank) for each in (width, stride or width, padding, dilation)]
    axes = []
    for size, k, s, p, d in zip(x.shape[-rank:], *options, strict=True):
        room = size + 2 * p - d * (k - 1)
        starts = range(0, min(room + s - 1, size + p) if ceil_mode else room, s)
        axes.append([range(i, min(i + d * k, size + 2 * p), d) for i in starts])
    margins = [(0, 0)] * (x.ndim - rank) + [(p, p) for p in options[2]]
    return np.pad(x, margins, constant_values=fill), axes


def adapted(x, sizes):
    pairs = zip(x.shape[-len(sizes) :], sizes, strict=True)
    return [[range(i * n // m, -(-(i + 1) * n // m)) for i in range(m)] for n, m in pairs]


def entries(rank):
    last = tuple(range(-rank, 0))
    sizes = (4, 5, 7)[-rank:]

    def max_pool(x, width, stride=None, padding=0, dilation=1, ceil_mode=False):
        padded = slid(x.astype(float), rank, width, stride, padding, dilation, ceil_mode, -np.inf)
        return over(*padded, lambda w: w.max(last))

    def avg_pool(x, width, stride=None, padding=0, ceil_mode=False, with_pad=True, divisor=None):
        padded = slid(x, rank, width, stride, padding, 1, ceil_mode, 0 if with_pad else np.nan)
        return over(*padded, lambda w: np.nansum(w, last) / (divisor or (w == w).sum(last)))

    def adaptive(reduce):
        return lambda x, counts: over(x, adapted(x, counts), lambda w: reduce(w, last))

    batch, single = T(2, 3, *sizes), T(2, *sizes)
    bad = [call(batch, 0), call(batch, 9), call(batch, 2, 1, 2), call(T(2, 0, *sizes), 2)]
    errors = [(RuntimeError, each) for each in (*bad, call(batch, (2,) * 4), call(T(4), 2))]
    shared = [call(batch, 2), call(single, 3, 2, 1), call(T(0, 2, *sizes), 2)]
    adapting = [call(batch, (3, 2, 9)[-rank:]), call(single, (1,) * rank)]
    averaging = [call(batch, 3, 3, 1, True), call(batch, (2, 3, 2)[-rank:], 2, 1, True, False)]
    averaging += [call(single, 2, 1, 0, False, True, 3)] * (rank > 1)
    yield Entry(
        f"nn.functional.max_pool{rank}d",
        max_pool,
        [*shared, call(batch, 2, 3, 1, 2, True)],
        (*DTYPES, torch.uint8),
        errors=errors,
    )
    yield Entry(
        f"nn.functional.avg_pool{rank}d", avg_pool, shared + averaging, DTYPES, None, errors
    )
    yield Entry(f"nn.functional.adaptive_max_pool{rank}d", adaptive(np.max), adapting, DTYPES)
    yield Entry(f"nn.functional.adaptive_avg_pool{rank}d", adaptive(np.mean), adapting, DTYPES)
    yield Entry(
        f"nn.functional.lp_pool{rank}d",
        lambda x, p, width: (avg_pool(x**p, width) * width**rank) ** (1 / p),
        [call(single, 2, 2)],
        DTYPES,
    )


def fractional(x, width, counts, _random_samples):
    rows, columns = [0, 3, 5, 8], [0, 2, 5, 8]
    return over(
        x, [[range(i, i + 2) for i in axis] for axis in (rows, columns)], lambda w: w.max((-2, -1))
    )


ENTRIES = [
    *(entry for rank in (1, 2, 3) for entry in entries(rank)),
    Entry(
        "nn.functional.fractional_max_pool2d",
        fractional,
        [call(T(1, 10, 10), 2, 4, _random_samples=T(values=[[[0.1, 0.9]]], grad=False))],
        DTYPES,
        errors=[(RuntimeError, call(T(1, 4, 4), 2, 4)), (ValueError, call(T(1, 4, 4), 2))],
    ),
    Entry(
        "nn.functional.max_unpool1d",
        lambda x, indices, width: x @ np.eye(4)[indices[0]],
        [call(T(1, 2), T(values=[[1, 2]], dtype=torch.int64), 2)],
        DTYPES,
        errors=[(RuntimeError, call(T(1, 2), T(values=[[1, 4]], dtype=torch.int64), 2))],
    ),
]
