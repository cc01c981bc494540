import numpy as np

import opweave as torch
from tests.operators.table import COMPLEX, FLOATS, Entry, T, call, promoted_to_float

ANY, SMALL = [call(T(3, 4))], [call(T(3, 4, low=-0.9, high=0.9))]
PAIRS = [call(T(3, 4), T(4))]

ENTRIES = [
    *[
        Entry(name, getattr(np, name), ANY, (*FLOATS, *COMPLEX, torch.int64), promoted_to_float)
        for name in ("sin", "cos", "atan", "sinh", "cosh", "tanh", "asinh", "sinc")
    ],
    *[
        Entry(name, getattr(np, name), SMALL, FLOATS + COMPLEX)
        for name in ("tan", "asin", "acos", "atanh")
    ],
    Entry("sinc", np.sinc, [call(T(values=[0.0]))], orders=1),
    Entry("acosh", np.acosh, [call(T(3, 4, low=1.1))]),
    Entry("acosh", np.acosh, ANY, COMPLEX),
    Entry("atan2", np.atan2, PAIRS, (*FLOATS, torch.int64), promoted_to_float),
    Entry("hypot", np.hypot, PAIRS),
    Entry("deg2rad", np.deg2rad, ANY),
    Entry("rad2deg", np.rad2deg, ANY),
]
