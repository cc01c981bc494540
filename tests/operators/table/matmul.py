import numpy as np

import opweave as torch
from tests.operators.table import NUMBERS, Entry, T, call


def added(multiply):
    def reference(addend, left, right, beta=1, alpha=1):
        return alpha * multiply(left, right) + (beta * addend if beta else 0)

    return reference


def scalings(*operands):
    factors = [{}, {"beta": 0}, {"beta": 2, "alpha": 3}]
    return [call(*operands, **each) for each in factors]


def refused(*calls):
    return [(RuntimeError, each) for each in calls]


def entry(name, reference, calls, *bad):
    return Entry(name, reference, calls, NUMBERS, errors=refused(*bad))


DOUBLES = T(3, 2, dtype=torch.float64)
NANS = T(values=[np.nan, np.nan], grad=False)

ENTRIES = [
    entry(
        "mm",
        np.matmul,
        [call(T(2, 3), T(3, 4)), call(T(2, 0), T(0, 3)), call(T(0, 2), T(2, 3))],
        call(T(3), T(3, 2)),
        call(T(2, 3), T(2, 3)),
        call(T(2, 3), DOUBLES),
    ),
    entry(
        "bmm",
        np.matmul,
        [call(T(2, 2, 3), T(2, 3, 1))],
        call(T(1, 2, 3), T(2, 3, 2)),
        call(T(2, 3), T(2, 3, 2)),
    ),
    entry(
        "matmul",
        np.matmul,
        [
            call(T(3), T(3)),
            call(T(3), T(3, 2)),
            call(T(2, 3), T(3)),
            call(T(2, 2, 3), T(3)),
            call(T(3), T(2, 3, 2)),
            call(T(2, 2, 3), T(3, 2)),
            call(T(2, 3), T(2, 3, 2)),
            call(T(2, 2, 3), T(2, 3, 2)),
            call(T(2, 1, 2, 3), T(3, 3, 1)),
            call(T(2, 0, 3), T(3, 2)),
        ],
        call(T(), T(3)),
        call(T(2), T(3)),
        call(T(2, 2, 3), T(3, 3, 2)),
    ),
    entry(
        "ops.aten.linear",
        lambda x, weight, bias=0: x @ weight.T + bias,
        [
            call(T(2, 3), T(4, 3)),
            call(T(3), T(2, 3), T(2)),
            call(T(2, 2, 3), T(2, 3), T(2)),
            call(T(2, 2, 3), T(2, 3), T(2, 1)),
            call(T(2, 2, 3), T(3), T()),
            call(T(2, 2, 0), T(2, 0), T(2)),
        ],
        call(T(), T(2, 3)),
        call(T(2, 3), T(3, 2)),
        call(T(2, 3), T(2, 3), T(3)),
        call(T(2, 2), DOUBLES),
    ),
    entry(
        "addmm",
        added(np.matmul),
        [*scalings(T(2, 4), T(2, 3), T(3, 4)), call(T(4), T(2, 3), T(3, 4))],
        call(T(3), T(2, 3), T(3, 4)),
        call(DOUBLES, T(3, 3), T(3, 2)),
    ),
    Entry("addmm", added(np.matmul), [call(NANS, T(2, 3), T(3, 2), beta=0, alpha=0.5)]),
    Entry(
        "_weight_int8pack_mm",
        lambda x, weight, scales: x @ weight.T * scales,
        [call(T(rows, 3), T(4, 3, dtype=torch.int8), T(4)) for rows in (0, 1, 2)],
        errors=refused(
            call(T(2, 3), T(4, 3), T(4)), call(T(2, 3), T(4, 2, dtype=torch.int8), T(4))
        ),
    ),
    entry("mv", np.matmul, [call(T(2, 3), T(3))], call(T(2, 3), T(3, 1))),
    entry("dot", np.dot, [call(T(3), T(3))], call(T(3, 3), T(3)), call(T(2), T(3))),
    entry("vdot", np.vdot, [call(T(3), T(3))]),
    entry("inner", np.inner, [call(T(2, 3), T(2, 2, 3)), call(T(3), T(3)), call(T(), T(2))]),
    entry("outer", np.outer, [call(T(2), T(3))], call(T(2, 1), T(3))),
    entry("ger", np.outer, [call(T(2), T(3))]),
    entry(
        "addmv",
        added(np.matmul),
        [*scalings(T(2), T(2, 3), T(3)), call(T(), T(2, 3), T(3))],
        call(T(2, 1), T(2, 3), T(3)),
    ),
    entry("addr", added(np.outer), scalings(T(2, 3), T(2), T(3)), call(T(2, 2, 3), T(2), T(3))),
    entry("baddbmm", added(np.matmul), scalings(T(2, 2, 1), T(2, 2, 3), T(2, 3, 1))),
    entry(
        "addbmm",
        added(lambda left, right: (left @ right).sum(0)),
        scalings(T(2, 2), T(2, 2, 3), T(2, 3, 2)),
        call(T(2, 2), T(2, 2, 3), T(3, 2, 2)),
    ),
]
