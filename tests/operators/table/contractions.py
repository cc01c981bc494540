import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

DTYPES = (torch.float32, torch.float64, torch.int64, torch.complex128)

ENTRIES = [
    Entry(
        "einsum",
        np.einsum,
        [
            call("ij,jk", T(2, 3), T(3, 2)),
            call("bhqd, bhkd -> bhqk", T(2, 1, 2, 3), T(1, 2, 1, 3)),
            call("ij,jk->ki", T(2, 1), T(3, 2)),
            call("i,j->ij", T(2), T(3)),
            call("ij,k->", T(2, 3), T(2)),
            call("aB", T(2, 3)),
            call("ii", T(3, 3)),
            call("iji->ji", T(2, 3, 2)),
            call("...i,...i->...", T(2, 1, 3), T(2, 3)),
            call("ij,kl,jk->il", T(2, 3), T(2, 2), T(3, 2)),
            call(",i", T(), T(2)),
            call(T(2, 3), [0, 27], T(3), [27], [0]),
        ],
        DTYPES,
        errors=[
            (RuntimeError, call("ij,jk", T(2, 3), T(2, 3))),
            (RuntimeError, call("i,i", T(2))),
            (RuntimeError, call("i", T(2, 3))),
            (RuntimeError, call("ii", T(1, 3))),
            (RuntimeError, call("i->j", T(3))),
            (RuntimeError, call("i->ii", T(3))),
            (RuntimeError, call("i1", T(3, 3))),
            (ValueError, call(T(3), [52])),
        ],
        aliases=True,
    ),
    Entry(
        "tensordot",
        np.tensordot,
        [
            call(T(2, 3, 2), T(3, 2, 1)),
            call(T(2), T(3), 0),
            call(T(2, 3), T(3, 2), ([0, -1], [1, 0])),
        ],
        DTYPES,
        errors=[(RuntimeError, call(T(2), T(2), 3)), (RuntimeError, call(T(2), T(3), 1))],
    ),
    Entry(
        "bilinear",
        lambda x, y, weight, bias=0: np.einsum("...i,oij,...j->...o", x, weight, y) + bias,
        [call(T(2, 3), T(2, 2), T(2, 3, 2), T(2)), call(T(3), T(2), T(1, 3, 2))],
        DTYPES,
        errors=[(RuntimeError, call(T(2, 3), T(1, 2), T(2, 3, 2)))],
    ),
    Entry("kron", np.kron, [call(T(2, 3), T(2, 2)), call(T(2), T(2, 3)), call(T(), T())], DTYPES),
]
