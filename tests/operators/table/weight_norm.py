import numpy as np

from tests.operators.table import Entry, T, call


def norm_except_dim(v, pow=2, dim=0):
    others = None if dim == -1 else tuple(each for each in range(v.ndim) if each != dim)
    return np.sum(abs(v) ** pow, others, keepdims=dim != -1) ** (1 / pow)


ENTRIES = [
    Entry(
        "norm_except_dim",
        norm_except_dim,
        [call(T(3, 4)), call(T(2, 3, 2), 1, 1), call(T(3, 2), 2, -1), call(T(3))],
        errors=[(IndexError, call(T(3, 4), 2, 2))],
    ),
    Entry(
        "_weight_norm",
        lambda v, g, dim=0: v * g / norm_except_dim(v, 2, dim),
        [call(T(3, 4), T(3, 1)), call(T(2, 3, 2), T(1, 1, 2), 2), call(T(3, 2), T(), -1)],
    ),
]
