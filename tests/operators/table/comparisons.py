import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, FLOATS, NUMBERS, REALS, Entry, T, always, call

BOOL = always(torch.bool)
PAIRS = [call(T(3, 4), T(4)), call(T(values=[0, 1, 2]), T(values=[2, 1, 0])), call(T(5), 1)]
SPECIAL = [call(T(values=[-np.inf, -1.0, -0.0, 0.0, np.inf, np.nan]))]
UNORDERED = [(RuntimeError, call(T(3, dtype=torch.complex64), T(3)))]
NEAR = T(values=[1.0, 2.0, np.inf, np.nan, 5.0]), T(values=[1.0, 2.25, np.inf, np.nan, np.inf])
CLOSE = [call(*NEAR), call(*NEAR, atol=0.5, equal_nan=True), call(T(3), T(3, low=1), rtol=9.0)]

ENTRIES = [
    Entry("eq", np.equal, PAIRS, EVERYTHING, BOOL),
    Entry("ne", np.not_equal, PAIRS, EVERYTHING, BOOL),
    Entry("lt", np.less, PAIRS, REALS, BOOL, UNORDERED),
    Entry("le", np.less_equal, PAIRS, REALS, BOOL, UNORDERED),
    Entry("gt", np.greater, PAIRS, REALS, BOOL, UNORDERED),
    Entry("ge", np.greater_equal, PAIRS, REALS, BOOL, UNORDERED),
    *[
        Entry(name, getattr(np, name), SPECIAL, FLOATS, BOOL)
        for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "signbit")
    ],
    Entry("isreal", np.isreal, [call(T(3)), call(T(values=[1, 2]))], NUMBERS, BOOL),
    Entry(
        "isclose",
        np.isclose,
        CLOSE,
        FLOATS,
        BOOL,
        errors=[
            (RuntimeError, call(T(3), T(3, dtype=torch.float64))),
            (RuntimeError, call(T(3), T(3), rtol=-1.0)),
        ],
    ),
    Entry("allclose", np.allclose, CLOSE, needs_data=True, orders=0),
]
