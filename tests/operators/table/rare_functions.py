import numpy as np
from numpy import polynomial
from scipy import special

import opweave as torch
from tests.operators.table import Entry, T, call

WIDE = (torch.float32, torch.float64)
ANY, POSITIVE = [call(T(3, 4))], [call(T(3, 4, low=0.5))]
UNIT = T(5, low=0.05, high=0.95)
SHAPE_AND_POINT = [call(T(3, 4, low=1.5, grad=False), T(4, low=0.5))]
BESSEL = {
    "bessel_j": special.jv,
    "bessel_y": special.yv,
    "modified_bessel_i": special.iv,
    "modified_bessel_k": special.kv,
    "scaled_modified_bessel_k": special.kve,
}
# Chebyshev's polynomials, in terms of the angle whose cosine is the argument.
CHEBYSHEV = {
    "t": lambda angle, n: np.cos(n * angle),
    "u": lambda angle, n: np.sin((n + 1) * angle) / np.sin(angle),
    "v": lambda angle, n: np.cos((n + 0.5) * angle) / np.cos(angle / 2),
    "w": lambda angle, n: np.sin((n + 0.5) * angle) / np.sin(angle / 2),
}
BASES = {
    "hermite_polynomial_h": polynomial.Hermite,
    "hermite_polynomial_he": polynomial.HermiteE,
    "laguerre_polynomial_l": polynomial.Laguerre,
    "legendre_polynomial_p": polynomial.Legendre,
}


def polynomials(name, evaluate):
    def reference(x, n):
        return np.vectorize(lambda x, n: evaluate(x, int(n)) if n >= 0 else 0.0)(x, n)

    degrees = T(values=[-2, 0, 1, 2.5, 7])
    calls = [call(UNIT, degrees), call(UNIT, 3), call(0.25, degrees)]
    return Entry(f"special.{name}", reference, calls, WIDE, orders=0)


ENTRIES = [
    Entry("i0", special.i0, ANY),
    *[
        Entry(f"special.{name}", getattr(special, name), ANY, WIDE)
        for name in ("erfcx", "log_ndtr", "i0e", "i1", "i1e")
    ],
    Entry("special.ndtri", special.ndtri, [call(UNIT)], WIDE),
    *[
        Entry(f"special.{name}{n}", lambda x, f=f, n=n: f(n, x), POSITIVE, WIDE, orders=0)
        for name, f in BESSEL.items()
        for n in (0, 1)
    ],
    Entry("special.airy_ai", lambda x: special.airy(x)[0], ANY, WIDE, orders=0),
    Entry("special.spherical_bessel_j0", lambda x: np.sinc(x / np.pi), ANY, WIDE, orders=0),
    Entry("igamma", special.gammainc, SHAPE_AND_POINT),
    Entry("igammac", special.gammaincc, SHAPE_AND_POINT),
    Entry("special.zeta", special.zeta, [*SHAPE_AND_POINT, call(2, UNIT)], WIDE),
    *[
        polynomials(f"chebyshev_polynomial_{kind}", lambda x, n, f=f: f(np.acos(x), n))
        for kind, f in CHEBYSHEV.items()
    ],
    *[
        polynomials(f"shifted_chebyshev_polynomial_{k}", lambda x, n, f=f: f(np.acos(2 * x - 1), n))
        for k, f in CHEBYSHEV.items()
    ],
    *[polynomials(name, lambda x, n, b=basis: b.basis(n)(x)) for name, basis in BASES.items()],
]
