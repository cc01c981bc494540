import numpy as np
from scipy import special

import opweave as torch
from tests.operators.table import FLOATS, Entry, T, call, promoted_to_float

ANY, POSITIVE = [call(T(3, 4))], [call(T(3, 4, low=0.5, high=20))]
UNIT = T(3, 4, low=0.05, high=0.95)
BETWEEN_POLES = T(values=[-7.375, -0.5, 0.25, 3.0, 40.0])
PRODUCTS = [call(T(3, 4), T(4, low=0.5)), call(T(3), 2), call(2, T(3, low=0.5))]

ENTRIES = [
    Entry("erf", special.erf, ANY, (*FLOATS, torch.int64), promoted_to_float),
    Entry("erfc", special.erfc, ANY),
    Entry("erfinv", special.erfinv, [call(T(3, 4, low=-0.95, high=0.95))]),
    Entry("special.ndtr", special.ndtr, ANY),
    Entry("lgamma", special.gammaln, [*POSITIVE, call(BETWEEN_POLES)]),
    Entry("digamma", special.digamma, [*POSITIVE, call(BETWEEN_POLES)]),
    Entry(
        "polygamma",
        special.polygamma,
        [call(n, BETWEEN_POLES) for n in range(3)],
        errors=[(RuntimeError, call(-1, UNIT))],
    ),
    Entry(
        "mvlgamma",
        special.multigammaln,
        [call(T(3, 4, low=2, high=9), 3)],
        errors=[(RuntimeError, call(UNIT, 0))],
    ),
    Entry(
        "logit",
        lambda x, eps=0: special.logit(np.clip(x, eps, 1 - eps)),
        [call(UNIT), call(UNIT, 0.25)],
    ),
    Entry("special.entr", special.entr, POSITIVE),
    Entry("xlogy", special.xlogy, PRODUCTS),
    Entry("special.xlog1py", special.xlog1py, PRODUCTS),
]
