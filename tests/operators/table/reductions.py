import numpy as np

import opweave as torch
from tests.operators.table import (
    COMPLEX,
    EVERYTHING,
    FLOATS,
    NUMBERS,
    REALS,
    Entry,
    T,
    always,
    call,
    promoted_to_float,
)

NAN, INF = np.nan, np.inf
ONE_DIM = [call(T(3, 4), 1), call(T(2, 3, 4), -2, keepdim=True), call(T(5), dim=0), call(T(), 0)]
WHOLE = [call(T(3, 4)), call(T())]
ANY_DIMS = [*WHOLE, *ONE_DIM, call(T(2, 3, 4), (2, 0)), call(T(2, 3, 4), [0, 1], keepdim=True)]
EMPTY = [call(T(0, 3), 0), call(T(0, 3), 1)]
WITH_NAN = T(values=[[1, NAN, 3, NAN], [2, 5, -1, 0]], dtype=torch.float32)
BAD_DIMS = [(IndexError, call(T(3), 1)), (RuntimeError, call(T(3, 4), (0, -2)))]
INTEGRAL = (RuntimeError, call(T(3, dtype=torch.int64)))


def along(function, **fixed):
    """A NumPy reduction with PyTorch's arguments."""

    def reference(x, dim=None, keepdim=False, **options):
        axis = None if dim is None or not x.ndim else tuple(dim) if type(dim) is list else dim
        return function(x, axis=axis, keepdims=keepdim, **fixed, **options)

    return reference


def widening(dtype):
    return dtype if dtype.kind in "fc" else torch.int64


def real(dtype):
    return dtype.to_real()


def extreme(value, index, pairwise):
    def reference(x, dim=None, keepdim=False):
        if isinstance(dim, np.ndarray):
            return pairwise(x, dim)
        found = along(value)(x, dim, keepdim)
        return found if dim is None else (found, along(index)(x, dim, keepdim))

    return reference


def spread(function, with_mean=False):
    def reference(x, dim=None, unbiased=True, keepdim=False, correction=None):
        ddof = int(unbiased) if correction is None else correction
        found = along(function, ddof=ddof)(x, dim, keepdim)
        return (found, along(np.mean)(x, dim, keepdim)) if with_mean else found

    return reference


def logsumexp(x, dim, keepdim=False):
    return np.log(along(np.sum)(np.exp(x.astype(np.result_type(x, float))), dim, keepdim))


def norm(x, p=2, dim=None, keepdim=False):
    p = 2 if p == "fro" else p
    if p == 0 or abs(p) == INF:
        return along({0: np.count_nonzero, INF: np.max, -INF: np.min}[p])(abs(x), dim, keepdim)
    return along(np.sum)(abs(x) ** p, dim, keepdim) ** (1 / p)


SPREADS = [
    call(T(3, 4)),
    call(T(3, 4), 1),
    call(T(2, 3, 4), (0, 2), correction=2, keepdim=True),
    call(T(5), correction=0.5),
]
NORMS = [
    call(T(3, 4)),
    call(T(), 3),
    call(T(0, 3), 2, 0),
    *[call(T(3, 4), p, 1) for p in (0, 1, 2, 3, 0.5, -1, INF, -INF)],
    call(T(2, 3, 4), 2, (0, 2), True),
]
CHOICES = [*WHOLE, *ONE_DIM, call(T(0, 3), 1)]
NO_CHOICE = [(IndexError, call(T(0, 3), 0)), (RuntimeError, call(T(3, dtype=torch.complex64), 0))]
ZEROS = [call(T(values=[[2, 0, 3], [0, 4, 0], [1, 2, 3]]), 1)]
ORDERED = (*REALS, torch.bool)

ENTRIES = [
    Entry("sum", along(np.sum), [*ANY_DIMS, *EMPTY], EVERYTHING, widening, BAD_DIMS),
    Entry("mean", along(np.mean), ANY_DIMS, FLOATS + COMPLEX, errors=[*BAD_DIMS, INTEGRAL]),
    Entry("prod", along(np.prod), [*WHOLE, *ONE_DIM, *EMPTY, *ZEROS], NUMBERS, widening),
    Entry("nansum", along(np.nansum), ANY_DIMS, REALS, widening),
    Entry("nansum", along(np.nansum), [call(WITH_NAN, 1)], (torch.float32,)),
    Entry("nanmean", along(np.nanmean), ANY_DIMS, errors=[INTEGRAL]),
    Entry("nanmean", along(np.nanmean), [call(WITH_NAN, 1)], (torch.float32,)),
    Entry(
        "Tensor.sum_to_size",
        lambda x, size: x.sum((0, 2)).reshape(size),
        [call(T(2, 3, 4), (3, 1))],
        errors=[(RuntimeError, call(T(2, 3), (2, 2))), (RuntimeError, call(T(3), (1, 3)))],
    ),
    *[
        Entry(
            name,
            along(getattr(np, name)),
            [*ANY_DIMS, *EMPTY, *ZEROS],
            EVERYTHING,
            lambda dtype: dtype if dtype is torch.uint8 else torch.bool,
            BAD_DIMS,
        )
        for name in ("all", "any")
    ],
    Entry(
        "count_nonzero",
        along(np.count_nonzero),
        [*WHOLE, *ZEROS, call(T(2, 3, 4), (0, 2))],
        EVERYTHING,
        always(torch.int64),
    ),
    Entry("logsumexp", logsumexp, ANY_DIMS[2:], NUMBERS, promoted_to_float),
    Entry("logsumexp", logsumexp, [*EMPTY, call(T(values=[[INF, 1], [-INF, -INF]]), 1)], orders=0),
    *[
        entry
        for value, index, pairwise, name in [
            (np.max, np.argmax, np.maximum, "max"),
            (np.min, np.argmin, np.minimum, "min"),
        ]
        for entry in [
            Entry(f"a{name}", along(value), ANY_DIMS, ORDERED, errors=NO_CHOICE),
            Entry(f"arg{name}", along(index), CHOICES, REALS, always(torch.int64), NO_CHOICE),
            Entry(
                name,
                extreme(value, index, pairwise),
                [*CHOICES, call(T(3, 4), T(4))],
                ORDERED,
                errors=[*NO_CHOICE, (RuntimeError, call(T(0)))],
            ),
            Entry(name, extreme(value, index, pairwise), [call(WITH_NAN, 1)], (torch.float32,)),
        ]
    ],
    Entry(
        "aminmax",
        lambda x, **options: (along(np.min)(x, **options), along(np.max)(x, **options)),
        [*WHOLE, call(T(3, 4), dim=1, keepdim=True)],
        ORDERED,
    ),
    *[
        Entry(
            name + suffix,
            spread(getattr(np, name), bool(suffix)),
            SPREADS,
            FLOATS + COMPLEX,
            real,
            [*BAD_DIMS, INTEGRAL],
        )
        for name in ("var", "std")
        for suffix in ("", "_mean")
    ],
    Entry(
        "Tensor.var", spread(np.var), [call(T(3, 4), unbiased=False), call(T(3), 0, False, True)]
    ),
    Entry("ops.aten.std_mean", spread(np.std, True), [call(T(3, 4), [0], False, True)]),
    Entry(
        "ops.aten.linalg_vector_norm",
        norm,
        NORMS,
        FLOATS + COMPLEX,
        real,
        [INTEGRAL, (RuntimeError, call(T(0), INF)), (RuntimeError, call(T(3), dtype=torch.half))],
    ),
    Entry("ops.aten.norm", norm, [call(T(3, 4)), call(T(3, 4), 1, [1], True)]),
    *[
        Entry(
            name,
            norm,
            [call(T(3, 4)), call(T(2, 3, 4), "fro", (1, 2)), call(T(3, 4), p=1, dim=0)],
            errors=[(RuntimeError, call(T(3), "two"))],
        )
        for name in ("norm", "Tensor.norm")
    ],
]
