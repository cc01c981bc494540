import numpy as np

import opweave as torch
from tests.operators.table import COMPLEX, FLOATS, REALS, Entry, T, always, call, promoted_to_float
from tests.operators.table.reductions import INF, ONE_DIM, ORDERED, WHOLE, WITH_NAN, along, norm
from tests.operators.table.sorting import SCANS, running, sort

WIDE = (torch.float32, torch.float64)
LONG = torch.int64


def kthvalue(x, k, dim=-1, keepdim=False):
    return [np.take(y, [k - 1] if keepdim else k - 1, dim) if x.ndim else y for y in sort(x, dim)]


def median(x, dim=None, keepdim=False):
    if dim is None:
        return np.sort(x, None)[(x.size - 1) // 2]
    return kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)


def running_extreme(choose):
    def reference(x, dim):
        def latest(row):
            return [i - choose(row[i::-1]) for i in range(len(row))]

        if not x.size or not x.ndim:
            return x, np.zeros(x.shape)
        indices = np.apply_along_axis(latest, dim, x)
        return np.take_along_axis(x, indices, dim), indices

    return reference


def quantile(function):
    def reference(x, q, dim=None, keepdim=False, interpolation="linear"):
        return along(function, q=q, method=interpolation)(x, dim, keepdim)

    return reference


def unique(x, return_inverse=False, return_counts=False, dim=None):
    return np.unique(x, False, return_inverse, return_counts, dim)


def searchsorted(rows, values, right=False, side=None, sorter=None):
    side = side or ("right" if right else "left")
    if rows.ndim == 1:
        return np.searchsorted(rows, values, side, sorter)
    return np.array([np.searchsorted(*pair, side) for pair in zip(rows, values, strict=True)])


def renorm(x, p, dim, limit):
    norms = norm(x, p, tuple(each for each in range(x.ndim) if each != dim), True)
    return x * np.where(norms > limit, limit / (norms + 1e-7), 1)


def trapezoid(y, x=None, dx=1, dim=-1):
    return np.trapezoid(y, x, dx, dim)


def gradient(y, spacing=(), dim=None, edge_order=1):
    spacing = spacing if isinstance(spacing, list | tuple) else [spacing]
    return np.gradient(y, *spacing, axis=dim, edge_order=edge_order)


def cov(x, correction=1, **weights):
    return np.cov(x, ddof=correction, **weights)


def histogram(x, bins, range=None, weight=None, density=False):
    return np.histogram(x, bins, range, density, weight)


def literal(name, arguments, expected, dtypes=(torch.float32,), **options):
    return Entry(name, lambda *_, **__: expected, [arguments], dtypes, **options)


QUANTILES = [
    call(T(3, 4), 0.3),
    call(T(), 0.5, 0),
    call(T(3, 4, 2), T(values=[0.1, 0.8]), 1, True),
    *[
        call(T(2, 6), 0.35, -1, interpolation=each)
        for each in ("lower", "higher", "nearest", "midpoint")
    ],
]
BAD_QUANTILES = [
    (RuntimeError, call(T(3), 1.5)),
    (RuntimeError, call(T(3), T(values=[-0.5]))),
    (RuntimeError, call(T(0), 0.5)),
    (RuntimeError, call(T(3), 0.5, interpolation="cubic")),
]
REPEATS = T(values=[[3, 1, 3], [0, 1, 0], [3, 1, 3]])
RISING = T(values=[0, 1, 1, 2, 5])
TIMES = T(values=[0, 1, 3, 3.5])
TRAPEZOIDS = [
    call(T(3, 4)),
    call(T(3, 4), dx=2, dim=0),
    call(T(4, 2), TIMES, dim=0),
    call(T(3, 4), T(3, 4)),
]
COUNTS = {"orders": 0, "needs_data": True}

ENTRIES = [
    Entry("cummax", running_extreme(np.argmax), SCANS[:-1], ORDERED),
    Entry("cummin", running_extreme(np.argmin), SCANS[:-1], ORDERED),
    literal(
        "cummax",
        call(WITH_NAN, 1),
        (np.array([[1, *[np.nan] * 3], [2, 5, 5, 5]]), np.array([[0, 1, 1, 3], [0, 1, 1, 1]])),
    ),
    Entry("logcumsumexp", running(lambda x, dim: np.log(np.cumsum(np.exp(x), dim))), SCANS),
    Entry(
        "kthvalue",
        kthvalue,
        [call(T(3, 4), 2), call(T(3, 4, 2), 3, 0, True), call(T(), 1)],
        REALS,
        errors=[(RuntimeError, call(T(3), 0)), (RuntimeError, call(T(3), 4))],
    ),
    *[
        Entry(name, median, [*WHOLE, *ONE_DIM], REALS, errors=[(IndexError, call(T(0), 0))])
        for name in ("median", "nanmedian")
    ],
    literal("median", call(WITH_NAN, 1), (np.array([np.nan, 0]), np.array([1, 3]))),
    literal("nanmedian", call(WITH_NAN, 1), (np.array([1, 0]), np.array([0, 3]))),
    literal("median", call(T(0)), np.nan),
    literal("mode", call(T(values=[2, 1, 2, 1, 3, 1, 2])), (1, 5), REALS, orders=0),
    Entry("mode", lambda x, dim: kthvalue(x, 1, dim), [call(T(3, 4), 0), call(T(), 0)], WIDE),
    *[
        entry
        for name in ("quantile", "nanquantile")
        for entry in [
            Entry(name, quantile(getattr(np, name)), QUANTILES, WIDE, errors=BAD_QUANTILES),
            Entry(name, quantile(getattr(np, name)), [call(WITH_NAN, 0.4, 1)], WIDE[:1]),
        ]
    ],
    Entry(
        "unique",
        unique,
        [
            call(T(0, 2)),
            call(REPEATS, return_inverse=True, return_counts=True),
            call(REPEATS, return_inverse=True, dim=0),
            call(REPEATS, return_counts=True, dim=-1),
        ],
        ORDERED,
        **COUNTS,
    ),
    literal(
        "Tensor.unique", call(WITH_NAN), np.array([-1, 0, 1, 2, 3, 5, np.nan, np.nan]), **COUNTS
    ),
    literal(
        "unique_consecutive",
        call(T(values=[2, 2, 1, 2]), True, True),
        (np.array([2, 1, 2]), np.array([0, 0, 1, 2]), np.array([2, 1, 1])),
        REALS,
        **COUNTS,
    ),
    Entry(
        "searchsorted",
        searchsorted,
        [
            call(RISING, T(2, 3)),
            call(RISING, 1, right=True),
            call(T(values=[[0, 1, 1], [1, 2, 3]]), T(values=[[1, 0, 4], [1, 3, 0]]), side="right"),
            call(T(values=[[0, 1, 1], [1, 2, 3]]), T(values=[[1, 0, 4], [1, 3, 0]])),
            call(T(values=[2, 0, 1]), T(4), sorter=T(values=[1, 2, 0], dtype=LONG)),
        ],
        REALS,
        always(LONG),
        [
            (RuntimeError, call(T(2, 3), T(3, 3))),
            (RuntimeError, call(RISING, 1, side="left", right=True)),
            (RuntimeError, call(T(2), 1, sorter=T(values=[0, 2], dtype=LONG))),
        ],
    ),
    Entry(
        "bucketize",
        lambda x, edges, right=False: searchsorted(edges, x, right),
        [call(T(2, 3), RISING), call(1, RISING, right=True)],
        REALS,
        always(LONG),
    ),
    Entry(
        "bincount",
        np.bincount,
        [call(T(9, low=0)), call(T(0), minlength=2)],
        (LONG, torch.uint8),
        always(LONG),
        [(RuntimeError, call(T(values=[-1]))), (RuntimeError, call(T(values=[(1 << 63) - 1])))],
        **COUNTS,
    ),
    Entry("bincount", np.bincount, [call(T(9, low=0, dtype=LONG), T(9))], WIDE, **COUNTS),
    Entry(
        "histc",
        lambda x, bins, *ends: np.histogram(x, bins, ends or None)[0],
        [call(T(5, 6), 4), call(T(30), 3, -1, 2)],
        WIDE,
        errors=[(RuntimeError, call(T(3), 0)), (RuntimeError, call(WITH_NAN))],
        orders=0,
    ),
    Entry(
        "histogram",
        histogram,
        [
            call(T(5, 6), 4),
            call(T(30), 3, range=(-1, 2), weight=T(30)),
            call(T(30), TIMES, density=True),
        ],
        WIDE,
        orders=0,
    ),
    Entry(
        "histogramdd",
        lambda x, bins, range=None, weight=None, density=False: np.histogramdd(
            x, bins, range and np.reshape(range, (-1, 2)), density, weight
        ),
        [
            call(T(30, 3), 2),
            call(T(30, 2), (3, 2), (-1, 2, -3, 1), T(30)),
            call(T(30, 2), [TIMES, TIMES], density=True),
        ],
        WIDE,
        errors=[(RuntimeError, call(T(5, 3), (2, 2))), (RuntimeError, call(T(5), 2))],
        orders=0,
    ),
    Entry("dist", lambda x, y, p=2: norm(x - y, p), [call(T(3, 4), T(4)), call(T(3), T(3), 1)]),
    Entry(
        "cdist",
        lambda x, y, p=2, compute_mode=None: norm(x[..., None, :] - y[..., None, :, :], p, -1),
        [
            call(T(3, 4), T(2, 4)),
            call(T(30, 4), T(2, 2, 4)),
            call(T(3, 4), T(2, 4), compute_mode="use_mm_for_euclid_dist"),
            *[call(T(2, 1, 3, 4), T(2, 5, 4), p) for p in (1, 1.5, INF)],
        ],
        errors=[(RuntimeError, call(T(3, 4), T(3, 5))), (RuntimeError, call(T(3, 4), T(3, 4), -1))],
    ),
    Entry(
        "renorm",
        renorm,
        [call(T(4, 3), 2, 0, 3), call(T(2, 3, 4), 1, 1, 0.5)],
        errors=[(RuntimeError, call(T(3), 2, 0, 1)), (RuntimeError, call(T(3, 2), 0, 0, 1))],
    ),
    *[
        Entry(name, trapezoid, TRAPEZOIDS, errors=[(RuntimeError, call(T(3), T(4)))], slack=2)
        for name in ("trapezoid", "trapz")
    ],
    Entry(
        "cumulative_trapezoid",
        lambda y, x: np.stack([np.trapezoid(y[:, :n], x[:n]) for n in (2, 3, 4)], -1),
        [call(T(2, 4), TIMES)],
    ),
    Entry(
        "gradient",
        gradient,
        [
            call(T(2, 4)),
            call(T(3, 4), spacing=0.5, edge_order=2),
            call(T(3, 4), spacing=[2, 3], dim=(1, 0)),
            call(T(3, 4), spacing=[TIMES], dim=1, edge_order=2),
        ],
        WIDE + COMPLEX,
        errors=[
            (RuntimeError, call(T(2), edge_order=2)),
            (RuntimeError, call(T(3, 3), spacing=[1])),
        ],
    ),
    Entry(
        "cov", cov, [call(T(3, 5)), call(T(5), correction=0)], REALS + COMPLEX, promoted_to_float
    ),
    Entry(
        "cov",
        cov,
        [call(T(3, 5), fweights=T(5, low=1, dtype=LONG), aweights=T(5, low=1))],
        errors=[(RuntimeError, call(T(3), aweights=T(values=[1, -1, 1])))],
    ),
    Entry(
        "cov",
        cov,
        [call(T(3, 5), aweights=T(5, low=1, dtype=torch.float64))],
        result=always(torch.float64),
    ),
    Entry("corrcoef", np.corrcoef, [call(T(3, 5)), call(T(5))], FLOATS + COMPLEX),
]
