import numpy as np

import opweave as torch
from tests.operators.table import INTEGERS, REALS, Entry, T, call

PAIRS = [call(T(3, 4), T(4, low=1)), call(T(9), 2)]
NEGATIVE = [call(T(9), T(9, high=-1))]
BY_ZERO = [(RuntimeError, call(T(3, dtype=torch.int64), 0))]
SIGNED = (torch.float64, torch.int32)
ROUNDINGS = {"floor": np.floor, "trunc": np.trunc}

ENTRIES = [
    *[
        Entry(n, getattr(np, n), [call(T(3, 4))], REALS)
        for n in ("floor", "ceil", "trunc", "round")
    ],
    Entry("round", np.round, [call(T(5), decimals=1), call(T(5, high=500), decimals=-2)]),
    Entry("frac", lambda x: np.modf(x)[0], [call(T(3, 4))]),
    Entry("floor_divide", np.floor_divide, PAIRS, REALS, errors=BY_ZERO),
    Entry("remainder", np.remainder, [*PAIRS, call(7, T(5, low=1))], REALS, errors=BY_ZERO),
    Entry("remainder", np.remainder, NEGATIVE, SIGNED),
    Entry("fmod", np.fmod, PAIRS, REALS, errors=BY_ZERO),
    Entry("fmod", np.fmod, NEGATIVE, SIGNED),
    Entry(
        "div",
        lambda x, y, rounding_mode: ROUNDINGS[rounding_mode](x / y),
        [call(*each.args, rounding_mode=mode) for each in PAIRS + NEGATIVE for mode in ROUNDINGS],
        SIGNED,
        errors=[
            (RuntimeError, call(T(3), 2, rounding_mode="ceil")),
            (RuntimeError, call(T(3, dtype=torch.int64), 0, rounding_mode="trunc")),
        ],
    ),
    Entry("gcd", np.gcd, [call(T(9, high=15), T(9, high=15))], INTEGERS),
    Entry("lcm", np.lcm, [call(T(9, high=15), T(9, high=15))], INTEGERS),
]
