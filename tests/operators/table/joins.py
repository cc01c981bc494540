import itertools

import numpy as np

from tests.operators.table import EVERYTHING, Entry, T, call
from tests.operators.table.views import refused, view_entry


def cat(arrays, dim=0):
    return np.concatenate([each for each in arrays if each.shape != (0,)] or arrays, dim)


def block_diag(*blocks):
    blocks = [np.atleast_2d(each) for each in blocks]
    return np.block(
        [[a if a is b else np.zeros((len(a), b.shape[1])) for b in blocks] for a in blocks]
    )


def combinations(x, r=2, with_replacement=False):
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return np.array(list(choose(x, r))).reshape(-1, r)


PIECES = [
    call([T(2, 3), T(1, 3), T(0, 3)]),
    call((T(2, 1, 2), T(2, 3, 2)), -2),
    call([T(0), T(2, 3), T(0), T(2, 1)], 1),
    call([T(0), T(0)]),
    call([T(3)]),
]
MISFITS = refused(call([T(2, 3), T(2, 4)]), call([T(2, 3), T(3)]), call([T(), T()]))
BY_RANK = [call([T(), T()]), call([T(3), T(3)]), call([T(2, 3), T(2, 3)]), call([T(2, 1, 2)] * 2)]

ENTRIES = [
    Entry(
        "cat",
        cat,
        PIECES,
        EVERYTHING,
        errors=[*MISFITS, (ValueError, call([])), (IndexError, call([T(2)], 1))],
    ),
    Entry("concat", cat, PIECES[:2]),
    Entry("concatenate", cat, PIECES[:2]),
    Entry(
        "stack",
        np.stack,
        [*BY_RANK, call([T(2, 3)] * 3, 1), call([T(2, 3)] * 2, -1), call([T(0), T(0)])],
        EVERYTHING,
        errors=[*refused(call([T(2), T(3)]), call([])), (IndexError, call([T(2)], 2))],
    ),
    *(
        Entry(name, getattr(np, name), BY_RANK, errors=refused(call([])))
        for name in ("hstack", "vstack", "dstack", "column_stack")
    ),
    Entry("row_stack", np.vstack, BY_RANK),
    view_entry(
        "meshgrid",
        lambda *vectors, indexing="ij": np.meshgrid(*vectors, indexing=indexing),
        [call(T(2), T(3)), call(T(2), T(3), T(), indexing="xy"), call(T(2), indexing="xy")],
        refused(call(T(2, 2), T(2)), call(T(2), indexing="yx"), call()),
    ),
    Entry(
        "cartesian_prod",
        lambda *vectors: np.array(list(itertools.product(*vectors))),
        [call(T(2), T(3), T(2))],
        errors=refused(call(T(2), T())),
    ),
    Entry(
        "combinations",
        combinations,
        [call(T(4)), call(T(5), 3), call(T(3), 3, True), call(T(2), 3), call(T(3), 1)],
        errors=refused(call(T(2, 2)), call(T(2), -1), call(T(2), 10**9, True), call(T(99), 50)),
    ),
    Entry(
        "block_diag",
        block_diag,
        [call(T(2, 3), T(), T(2), T(0, 1))],
        EVERYTHING,
        errors=refused(call(T(1, 1, 1))),
    ),
]
