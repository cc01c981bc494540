import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

SPECIAL = T(values=[-np.inf, 1.5, np.inf, np.nan])

ENTRIES = [
    Entry("copysign", np.copysign, [call(T(3, 4), T(4)), call(T(3), -0.0)]),
    Entry("nextafter", np.nextafter, [call(T(3, 4), T(4))]),
    Entry(
        "ldexp",
        lambda x, exponent: x * 2.0**exponent,
        [call(T(3, 4), T(4)), call(T(3), T(3, dtype=torch.int32))],
    ),
    Entry("frexp", np.frexp, [call(T(3, 4))], errors=[(RuntimeError, call(T(dtype=torch.int8)))]),
    Entry(
        "nan_to_num",
        lambda x, nan=0, **limits: np.nan_to_num(x, nan=nan, **limits),
        [call(SPECIAL, 2.0, posinf=3.0, neginf=-4.0), call(T(3))],
    ),
]
