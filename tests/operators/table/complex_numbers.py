import numpy as np

import opweave as torch
from tests.operators.table import COMPLEX, Entry, T, call

PARTS = (torch.float32, torch.float64)
ONE, TWO = [call(T(3, 4)), call(T())], [call(T(3, 4), T(4))]
MIXED = [(RuntimeError, call(T(3), T(3, dtype=torch.float64)))]
REAL = [(RuntimeError, call(T(3, dtype=torch.float32)))]
to_real, to_complex = torch.dtype.to_real, torch.dtype.to_complex

ENTRIES = [
    Entry("real", np.real, ONE, PARTS + COMPLEX, to_real, aliases=True),
    Entry("imag", np.imag, ONE, COMPLEX, to_real, REAL, aliases=True),
    Entry("conj", np.conj, ONE, PARTS + COMPLEX, aliases=True),
    Entry("conj_physical", np.conj, ONE, COMPLEX),
    Entry("resolve_conj", np.asarray, ONE, COMPLEX, aliases=True),
    Entry("resolve_neg", np.asarray, ONE, COMPLEX, aliases=True),
    Entry(
        "view_as_real",
        lambda z: np.stack([z.real, z.imag], -1),
        ONE,
        COMPLEX,
        to_real,
        REAL,
        aliases=True,
    ),
    Entry("complex", lambda x, y: x + 1j * y, TWO, PARTS, to_complex, MIXED),
    Entry("polar", lambda size, angle: size * np.exp(1j * angle), TWO, PARTS, to_complex, MIXED),
    Entry("angle", np.angle, ONE, PARTS + COMPLEX, to_real),
]
