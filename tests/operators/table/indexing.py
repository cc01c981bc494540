import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, NUMBERS, REALS, Entry, T, always, call

SOME = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.complex128)


def at(values):
    return T(values=values, dtype=torch.int64)


def below(size, *shape, low=0):
    return T(*shape, low=low, high=size - 1, dtype=torch.int64)


def mask(*shape):
    return T(*shape, dtype=torch.bool)


def key(indices):
    return tuple(slice(None) if each is None else each for each in indices)


def index_put(x, indices, values, accumulate=False):
    if accumulate:
        np.add.at(x, key(indices), values)
    else:
        x[key(indices)] = values
    return x


def index_fill(x, dim, index, value):
    np.moveaxis(np.atleast_1d(x), dim, 0)[index] = value
    return x


def put(x, index, source, accumulate=False):
    return index_put(x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(x.shape)


def masked_scatter(x, where, source):
    x, where = (each.copy() for each in np.broadcast_arrays(x, where))
    x[where] = source.ravel()[: where.sum()]
    return x


def nonzero_static(x, size, fill_value=-1):
    return np.concatenate([np.argwhere(x), np.full((size, x.ndim), fill_value)])[:size]


SPARSE = [call(T(values=[[0, 1, 2], [3, 0, 0]])), call(T(2, 3, 4)), call(T(0, 2))]
POSITIONS = {"dtypes": EVERYTHING, "result": always(torch.int64), "orders": 0}

ENTRIES = [
    Entry(
        "ops.aten.index",
        lambda x, indices: x[key(indices)],
        [
            call(T(3, 4), [at([2, -1, 0])]),
            call(T(3, 4), [at(1), at(2)]),
            call(T(3, 4, 2), [at([[0], [2]]), None, at([1, 0, 1])]),
            call(T(2, 5, 6, 40), [None, below(5, 30, 1, low=-5), below(6, 3)]),
            call(T(3, 4), [None, below(4, 0)]),
        ],
        SOME,
        errors=[(IndexError, call(T(3), [at([3])])), (IndexError, call(T(3), [None]))],
    ),
    Entry(
        "index_put",
        index_put,
        [
            call(T(3, 4), [at([2, -3])], T(4)),
            call(T(3, 4), [at([1, 1, 0]), at([2, 2, 3])], T(3), True),
            call(T(3, 2, 4), [at([1, 1]), None, at([2, 2])], T(2, 1), accumulate=True),
            call(T(3, 4), [mask(3, 4)], T()),
            call(T(90, 70), [at(np.arange(80)[::-1])], T(80, 70)),
            call(T(40, 50, 3), [below(40, 2000), below(50, 2000)], T(2000, 3), True),
            call(T(3, 4), [below(3, 0)], T(4), True),
        ],
        SOME,
        errors=[
            (IndexError, call(T(3), [at([0, 3])], T(2), True)),
            (RuntimeError, call(T(3), [at([0, 1])], T(3))),
        ],
    ),
    Entry(
        "index_fill",
        index_fill,
        [
            call(T(3, 4), 1, at([-1, 1, 1]), 2),
            call(T(3, 4), 0, at(1), T()),
            call(T(), 0, at([0]), 1),
        ],
        SOME,
        errors=[
            (IndexError, call(T(3), 0, at([3]), 1)),
            (RuntimeError, call(T(3), 0, at([0]), T(1))),
        ],
    ),
    Entry(
        "take",
        np.take,
        [call(T(3, 4), at([[0, -1], [5, 5]])), call(T(), at(0))],
        EVERYTHING,
        errors=[(IndexError, call(T(3), at([3])))],
    ),
    Entry(
        "put",
        put,
        [call(T(3, 4), at([[0, -1]]), T(2)), call(T(3, 4), at([5, 5]), T(2), True)],
        SOME,
        errors=[(IndexError, call(T(3), at([0]), T(2)))],
    ),
    Entry("nonzero", np.argwhere, [*SPARSE, call(T(values=1))], needs_data=True, **POSITIONS),
    Entry(
        "Tensor.nonzero",
        lambda x, as_tuple: np.nonzero(np.atleast_1d(x)),
        [call(T(values=[[0, 1], [3, 0]]), as_tuple=True), call(T(values=1), as_tuple=True)],
        needs_data=True,
        **POSITIONS,
    ),
    Entry("ops.aten.where.default", np.nonzero, SPARSE, needs_data=True, **POSITIONS),
    Entry("argwhere", np.argwhere, SPARSE, needs_data=True, **POSITIONS),
    Entry(
        "nonzero_static",
        nonzero_static,
        [call(T(2, 3), size=2), call(T(values=[0, 1]), size=3, fill_value=7)],
        errors=[(RuntimeError, call(T(3), size=-1))],
        **POSITIONS,
    ),
    Entry(
        "unravel_index",
        np.unravel_index,
        [call(T(2, 3, low=0, high=23), (2, 3, 4)), call(T(low=0), 5)],
        (torch.int64, torch.int32),
        always(torch.int64),
        errors=[(TypeError, call(T(3, dtype=torch.float32), 5)), (ValueError, call(T(3), (-1,)))],
    ),
    Entry(
        "masked_select",
        lambda x, where: np.extract(*np.broadcast_arrays(where, x)),
        [call(T(3, 4), mask(3, 4)), call(T(4), mask(3, 1)), call(T(), mask())],
        NUMBERS,
        errors=[(RuntimeError, call(T(3), T(3)))],
        needs_data=True,
    ),
    Entry(
        "masked_scatter",
        masked_scatter,
        [call(T(3, 4), mask(4), T(2, 7)), call(T(4), mask(3, 4), T(12)), call(T(), mask(), T())],
        REALS,
        errors=[(RuntimeError, call(T(2), T(values=[1, 1], dtype=torch.bool), T(1)))],
    ),
]
