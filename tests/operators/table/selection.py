import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, NUMBERS, REALS, Entry, T, call

MASK = T(3, 4, dtype=torch.bool)
PAIRS = [call(T(3, 4), T(4)), call(T(), T(2))]
BOUNDS = [call(T(3, 4), 1), call(T(3, 4), T(4))]

ENTRIES = [
    Entry(
        "where",
        np.where,
        [call(MASK, T(3, 4), T(4)), call(MASK, T(), T(3, 1))],
        EVERYTHING,
        errors=[(RuntimeError, call(T(3), T(3), T(3)))],
    ),
    Entry(
        "Tensor.where",
        lambda x, condition, other: np.where(condition, x, other),
        [call(T(4), MASK, 2)],
        NUMBERS,
    ),
    Entry(
        "masked_fill",
        lambda x, mask, value: np.where(mask, value, x),
        [call(T(3, 4), MASK, 1), call(T(2, 3, 4), MASK, T()), call(T(4), MASK, 0)],
        EVERYTHING,
        errors=[
            (RuntimeError, call(T(3, 4), MASK, T(1))),
            (RuntimeError, call(T(3, 4), T(3, 4), 1)),
            (RuntimeError, call(T(3, 4), MASK, T(dtype=torch.complex64))),
            (RuntimeError, call(T(3, 4, dtype=torch.float16), MASK, -1e9)),
        ],
    ),
    Entry(
        "clamp",
        lambda x, min=None, max=None: np.clip(x, min, max),
        [*BOUNDS, call(T(9), 0, 2), call(T(9), 2, 1), call(T(9), max=1), call(T(9), T(9), T(9))],
        REALS,
        errors=[(RuntimeError, call(T(3))), (RuntimeError, call(T(3, dtype=torch.int8), 0, 300))],
    ),
    Entry("clamp_min", np.maximum, BOUNDS, REALS),
    Entry("clamp_max", np.minimum, BOUNDS, REALS),
    Entry("maximum", np.maximum, PAIRS, (*REALS, torch.bool)),
    Entry("minimum", np.minimum, PAIRS, (*REALS, torch.bool)),
    Entry("fmax", np.fmax, PAIRS, REALS),
    Entry("fmin", np.fmin, PAIRS, REALS),
    Entry("heaviside", np.heaviside, [call(T(values=[-1, 0, 2], grad=False), T(3))]),
]
