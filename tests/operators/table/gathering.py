import operator

import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, Entry, T, call
from tests.operators.table.indexing import SOME, at, below

ORDERED = (torch.float32, torch.float64, torch.float16, torch.int64)
FOLDS = {"sum": sum, "prod": np.prod, "amax": max, "amin": min, None: operator.itemgetter(-1)}


def places(index, dim):
    for place in np.ndindex(index.shape):
        moved = list(place)
        moved[dim] = index[place]
        yield place, tuple(moved)


def gather(x, dim, index):
    x = np.atleast_1d(x)
    return np.reshape([x[to] for _, to in places(np.atleast_1d(index), dim)], index.shape)


def scatter(x, dim, index, src, reduce=None, include_self=True):
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    out, index, groups = np.atleast_1d(x), np.atleast_1d(index), {}
    src = np.atleast_1d(src) if isinstance(src, np.ndarray) else np.full(index.shape, src)
    for place, to in places(index, dim):
        groups.setdefault(to, [out[to]] * include_self).append(src[place])
    divide = operator.floordiv if x.dtype.kind == "i" else operator.truediv
    for to, group in groups.items():
        out[to] = divide(sum(group), len(group)) if reduce == "mean" else FOLDS[reduce](group)
    return x


def by_slices(x, dim, index, source, *args, **kwargs):
    spread = index.reshape(-1, *[1] * (x.ndim - dim % (x.ndim or 1) - 1))
    spread = np.broadcast_to(spread, source.shape or (1,))
    return scatter(x, dim, spread, source, *args, **kwargs)


def elementwise(*args, **kwargs):
    return [
        call(T(3, 4), 1, below(4, 2, 6), T(3, 7), *args, **kwargs),
        call(T(4), -1, at([1, 1, 3]), T(3), *args, **kwargs),
        call(T(), 0, at(0), T(), *args, **kwargs),
        call(T(3, 4), 0, below(3, 0, 4), T(2, 4), *args, **kwargs),
    ]


def slicewise(*args, **kwargs):
    return [
        call(T(4, 3), 0, at([2, 0, 2]), T(3, 3), *args, **kwargs),
        call(T(2, 3, 2), -2, at([1]), T(2, 1, 2), *args, **kwargs),
        call(T(), 0, at([0]), T(), *args, **kwargs),
    ]


BAD_SCATTERS = [
    (RuntimeError, call(T(3), 0, at([3]), T(1))),
    (RuntimeError, call(T(3), 0, at([-1]), T(1))),
    (RuntimeError, call(T(3), 0, at([0, 1]), T(1))),
    (RuntimeError, call(T(3), 0, at([0]), T(1, dtype=torch.int32))),
    (IndexError, call(T(3), 1, at([0]), T(1))),
]
BAD_SLICES = [
    (IndexError, call(T(3), 0, at([3]), T(1))),
    (IndexError, call(T(3), 0, at([0, 1]), T(1))),
    (RuntimeError, call(T(3, 2), 0, at([0]), T(1, 1))),
]

ENTRIES = [
    Entry(
        "index_select",
        lambda x, dim, index: x.take(index.ravel(), dim) if x.ndim else x,
        [
            call(T(3, 4), 0, at([2, 0, 2])),
            call(T(3, 4, 2), -2, T(values=[3, 1], dtype=torch.int32)),
            call(T(3, 4), 1, at(1)),
            call(T(), 0, at([0])),
            call(T(0, 3), 0, below(1, 0)),
        ],
        EVERYTHING,
        errors=[(IndexError, call(T(3), 0, at([-1]))), (IndexError, call(T(3), 0, at([[0]])))],
    ),
    Entry(
        "gather",
        gather,
        [
            call(T(3, 4), 0, below(3, 5, 2)),
            call(T(2, 3, 4), -1, below(4, 2, 3, 1)),
            call(T(3, 4), 1, below(4, 1, 3)),
            call(T(), 0, at([0, 0])),
            call(T(3), 0, at(1)),
            call(T(3, 4), 0, below(3, 0)),
        ],
        EVERYTHING,
        errors=[
            (RuntimeError, call(T(3), 0, at([-1]))),
            (RuntimeError, call(T(3, 1), 0, at([[0, 0]]))),
            (NotImplementedError, call(T(3), 0, at([0]), sparse_grad=True)),
        ],
    ),
    Entry(
        "take_along_dim",
        lambda x, index, dim=None: np.take_along_axis(
            x, index.ravel() if dim is None else index, dim
        ),
        [call(T(3, 4), below(4, 1, 5, low=-4), 1), call(T(3, 4), below(12, 2, 2))],
        SOME,
        errors=[(IndexError, call(T(3), at([3]), 0)), (RuntimeError, call(T(3), at([[0]]), 0))],
    ),
    Entry(
        "scatter",
        scatter,
        [
            call(T(3, 4), 1, at([[3, 0], [1, 2]]), T(3, 3)),
            call(T(3, 4), 0, below(3, 2, 4), 2),
            call(T(3, 4), 0, below(3, 2, 4), 2, reduce="multiply"),
            call(T(3, 4), 0, below(3, 2, 4), T(2, 4), reduce="add"),
            *elementwise()[2:],
        ],
        SOME,
        errors=[*BAD_SCATTERS, (RuntimeError, call(T(3), 0, at([0]), 1, reduce="sum"))],
    ),
    Entry("scatter_add", lambda *a: scatter(*a, "sum"), elementwise(), SOME, errors=BAD_SCATTERS),
    Entry(
        "scatter_reduce",
        scatter,
        [
            each
            for reduce in ("sum", "prod", "mean", "amax", "amin")
            for include_self in (True, False)
            for each in elementwise(reduce, include_self=include_self)
        ]
        + [call(T(3), 0, at([0, 0, 1, 1, 1]), T(values=[0, 2, 0, 0, 3]), "prod")],
        ORDERED,
        errors=[(RuntimeError, call(T(3), 0, at([0]), T(1), "median"))],
    ),
    Entry(
        "index_add",
        lambda x, dim, index, source, alpha=1: by_slices(
            x, dim, index, np.asarray(alpha * source), "sum"
        ),
        slicewise() + slicewise(alpha=2),
        SOME,
        errors=BAD_SLICES,
    ),
    Entry(
        "index_copy",
        by_slices,
        [call(T(3, 4), 1, at([3, 0]), T(3, 2)), *slicewise()[1:]],
        SOME,
        errors=BAD_SLICES,
    ),
    Entry(
        "index_reduce",
        by_slices,
        slicewise("amax") + slicewise("mean", include_self=False),
        ORDERED,
        errors=[(RuntimeError, call(T(3), 0, at([0]), T(1), "sum"))],
    ),
]
