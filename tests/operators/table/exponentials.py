import numpy as np

import opweave as torch
from tests.operators.table import COMPLEX, FLOATS, NUMBERS, Entry, T, call, promoted_to_float

POSITIVE = T(3, 4, low=0.5)
WIDE = (*FLOATS, *COMPLEX, torch.int64)
PAIRS = [call(T(3, 4), T(4))]

ENTRIES = [
    *[
        Entry(name, getattr(np, name), [call(POSITIVE)], WIDE, promoted_to_float)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")
    ],
    Entry("rsqrt", lambda x: x**-0.5, [call(POSITIVE)], WIDE, promoted_to_float),
    Entry("square", np.square, [call(T(3, 4))], NUMBERS),
    Entry(
        "pow",
        np.power,
        [call(T(3, 4, low=1), T(4, low=0)), call(2, T(4, low=0)), call(T(4), 0), call(T(4), 3)],
        NUMBERS,
        errors=[(RuntimeError, call(T(3, dtype=torch.int64), -1))],
    ),
    Entry(
        "pow",
        np.power,
        [call(POSITIVE, exponent) for exponent in (-2, -1, -0.5, 0.5, 1, 2.0, 2.5)],
        FLOATS + COMPLEX,
    ),
    Entry(
        "float_power",
        np.float_power,
        [call(POSITIVE, T(4)), call(POSITIVE, -2), call(2, T(4))],
        NUMBERS,
        lambda dtype: torch.complex128 if dtype.is_complex else torch.float64,
    ),
    Entry("logaddexp", np.logaddexp, PAIRS),
    Entry("logaddexp2", np.logaddexp2, PAIRS),
]
