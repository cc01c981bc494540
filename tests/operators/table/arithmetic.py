import numpy as np

import opweave as torch
from tests.operators.table import COMPLEX, FLOATS, NUMBERS, REALS, Entry, T, call, promoted_to_float

PAIRS = [
    call(T(3, 4), T(3, 4)),
    call(T(2, 1, 4), T(3, 1)),
    call(T(), T()),
    call(T(0, 3), T(3)),
    call(T(37, 41), T(41)),  # large enough for the compiled loop
    call(T(5), 2),
]
MISMATCHED = [(RuntimeError, call(T(3), T(4))), (TypeError, call(T(3), "two"))]

ENTRIES = [
    Entry(
        "add",
        lambda x, y, alpha=1: x + alpha * y,
        [*PAIRS, call(T(3), T(3), alpha=2), call(T(40, 40), 1, alpha=3)],
        REALS,
        errors=[*MISMATCHED, (RuntimeError, call(T(3, dtype=torch.int64), 1, alpha=0.5))],
    ),
    Entry(
        "sub",
        lambda x, y, alpha=1: x - alpha * y,
        [*PAIRS, call(T(3), T(3), alpha=2)],
        REALS,
        errors=[
            *MISMATCHED,
            (RuntimeError, call(T(3, dtype=torch.bool), T(3))),
            (RuntimeError, call(T(3, dtype=torch.bool), T(3, dtype=torch.bool))),
        ],
    ),
    Entry("rsub", lambda x, y, alpha=1: y - alpha * x, [*PAIRS, call(T(3), 2, alpha=2)], REALS),
    Entry("mul", np.multiply, PAIRS, REALS, errors=MISMATCHED),
    Entry(
        "div",
        np.divide,
        [call(T(3, 4), T(4, low=1)), call(T(40, 40), T(40, low=1)), call(T(3), 2)],
        REALS,
        result=promoted_to_float,
    ),
    Entry("neg", np.negative, [call(T(3, 4))], REALS),
    Entry("positive", np.positive, [call(T(3))], REALS, aliases=True),
    Entry("reciprocal", lambda x: 1 / x, [call(T(3, low=1))], NUMBERS, result=promoted_to_float),
    Entry("abs", np.abs, [call(T(3, 4))], NUMBERS, result=lambda dtype: dtype.to_real()),
    Entry("sign", np.sign, [call(T(3, 4))], REALS),
    Entry("sgn", np.sign, [call(T(3, 4))], NUMBERS),
    Entry(
        "addcmul",
        lambda x, a, b, value=1: x + value * a * b,
        [call(T(3, 4), T(4), T(3, 1)), call(T(3), T(3), T(3), value=2)],
        NUMBERS,
    ),
    Entry(
        "addcdiv",
        lambda x, a, b, value=1: x + value * a / b,
        [call(T(3, 4), T(4), T(3, 1, low=1)), call(T(3), T(3), T(3, low=1), value=-0.5)],
        FLOATS + COMPLEX,
        errors=[(RuntimeError, call(T(3), T(3, dtype=torch.int64), T(3, dtype=torch.int64)))],
    ),
    Entry(
        "lerp",
        lambda start, end, weight: start + weight * (end - start),
        [call(T(3, 4), T(4), 0.3), call(T(3, 4), T(4), T(3, 1, low=0, high=1))],
        FLOATS + COMPLEX,
        errors=[
            (RuntimeError, call(T(3), T(3, dtype=torch.float64), 0.5)),
            (RuntimeError, call(T(3), T(3), 1j)),
        ],
    ),
]
