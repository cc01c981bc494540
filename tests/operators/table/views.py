import numpy as np

from tests.operators.table import EVERYTHING, Entry, T, call


def view_entry(name, reference, calls, errors=()):
    return Entry(name, reference, calls, EVERYTHING, errors=list(errors), aliases=True)


ENTRIES = [
    view_entry(
        "Tensor.view",
        lambda x, *size: x.reshape(*size),
        [call(T(2, 6), 3, 4), call(T(2, 6), (-1, 3)), call(T(), 1, 1), call(T(0, 3), 3, 0)],
        [(RuntimeError, call(T(2, 6), 5, -1)), (RuntimeError, call(T(2, 6), -1, -1))],
    ),
    view_entry("reshape", np.reshape, [call(T(2, 3, 4), (6, -1)), call(T(1), ())]),
    view_entry(
        "transpose",
        np.swapaxes,
        [call(T(2, 3, 4), 0, -1), call(T(2, 3), 1, 1)],
        [(IndexError, call(T(2, 3), 0, 2))],
    ),
    view_entry(
        "permute",
        np.transpose,
        [call(T(2, 3, 4), (2, 0, -2))],
        [(RuntimeError, call(T(2, 3), (0, 0))), (RuntimeError, call(T(2, 3), (0,)))],
    ),
    view_entry(
        "Tensor.expand",
        np.broadcast_to,
        [call(T(3, 1), (2, 3, 4)), call(T(), (2,))],
        [(RuntimeError, call(T(3), (4,))), (RuntimeError, call(T(3), (-1, 3)))],
    ),
    view_entry("unsqueeze", np.expand_dims, [call(T(2, 3), 1), call(T(2, 3), -1), call(T(), 0)]),
    view_entry(
        "squeeze", np.squeeze, [call(T(1, 3, 1)), call(T(1, 3, 1), -1), call(T(1, 1), (0, 1))]
    ),
]
