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


def sliced(x, dim, start, end, step=1):
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def windows(x, dim, size, step):
    return sliced(
        np.lib.stride_tricks.sliding_window_view(x, size, dim), dim % x.ndim, 0, None, step
    )


def flattened(x, start=0, end=-1):
    return x.reshape(*x.shape[:start], -1, *x.shape[end % max(x.ndim, 1) + 1 :])


def each_of(function):
    return lambda *arrays: [function(each) for each in arrays]


def refused(*calls):
    return [(RuntimeError, each) for each in calls]


ENTRIES += [
    view_entry("ops.aten.alias", lambda x: x, [call(T(2, 3))]),
    view_entry(
        "select",
        lambda x, dim, index: x.take(index, dim),
        [call(T(2, 3), 1, -1), call(T(3), 0, 1)],
        [(IndexError, call(T(2, 3), 0, 2)), (IndexError, call(T(), 0, 0))],
    ),
    view_entry(
        "ops.aten.slice",
        sliced,
        [call(T(2, 7), 1, 1, -1, 2), call(T(4, 2), 0, -9, 3), call(T(4), 0, 3, 1)],
        refused(call(T(4), 0, 0, 4, 0)),
    ),
    view_entry(
        "narrow",
        lambda x, dim, start, length: x.take(np.arange(length) + start, dim),
        [call(T(2, 5), 1, 1, 3), call(T(4, 2), 0, -2, 2), call(T(3), 0, 3, 0)],
        [*refused(call(T(3), 0, 2, 2), call(T(3), 0, 0, -1)), (IndexError, call(T(3), 0, 4, 0))],
    ),
    view_entry(
        "diagonal",
        np.diagonal,
        [call(T(3, 4)), call(T(3, 2, 4), -1, 2, 0), call(T(3, 3), 5)],
        refused(call(T(3, 3), 0, 1, -1)),
    ),
    view_entry(
        "Tensor.unfold",
        windows,
        [call(T(7), 0, 3, 1), call(T(8, 2), 0, 2, 3), call(T(2, 6), -1, 4, 2)],
        refused(call(T(3), 0, 4, 1), call(T(3), 0, 1, 0)),
    ),
    view_entry(
        "t", np.transpose, [call(T(2, 3)), call(T(3)), call(T())], refused(call(T(1, 2, 3)))
    ),
    view_entry("swapaxes", np.swapaxes, [call(T(2, 3, 4), 0, -1)]),
    view_entry("swapdims", np.swapaxes, [call(T(2, 3, 4), 1, 0)]),
    view_entry("adjoint", lambda x: x.mT.conj(), [call(T(2, 3, 4))], refused(call(T(3)))),
    view_entry(
        "movedim",
        np.moveaxis,
        [call(T(2, 3, 4), 0, -1), call(T(2, 3, 4, 1), (3, 0), (1, 2))],
        refused(call(T(2, 3), (0, 1), (0,)), call(T(2, 3), (0, 1), (0, 0))),
    ),
    view_entry("moveaxis", np.moveaxis, [call(T(2, 3, 4), 2, 0)]),
    view_entry(
        "flatten",
        flattened,
        [call(T(2, 3, 4)), call(T(2, 3, 4), 0, 1), call(T(2, 3), 1), call(T())],
        refused(call(T(2, 3), 1, 0)),
    ),
    view_entry(
        "unflatten",
        lambda x, dim, sizes: x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :]),
        [call(T(2, 6, 2), 1, (-1, 2))],
        refused(call(T(6), 0, (4, -1)), call(T(1), 0, ())),
    ),
    view_entry("ravel", np.ravel, [call(T(2, 3)), call(T())]),
    view_entry("Tensor.view_as", lambda x, y: x.reshape(y.shape), [call(T(2, 3), T(6))]),
    view_entry("Tensor.reshape_as", lambda x, y: x.reshape(y.shape), [call(T(2, 3), T(3, 2))]),
    view_entry("Tensor.expand_as", lambda x, y: np.broadcast_to(x, y.shape), [call(T(3), T(2, 3))]),
    view_entry("broadcast_to", np.broadcast_to, [call(T(3, 1), (1, 3, 2))]),
    view_entry(
        "broadcast_tensors",
        np.broadcast_arrays,
        [call(T(3, 1), T(2), T())],
        refused(call(T(2), T(3))),
    ),
    *(
        view_entry(name, each_of(getattr(np, name)), [call(T()), call(T(2), T(2, 3), T(2, 1, 2))])
        for name in ("atleast_1d", "atleast_2d", "atleast_3d")
    ),
]

_COPIED = ["transpose", "permute", "Tensor.expand", "unsqueeze", "squeeze", "ops.aten.alias"]
_COPIED += ["select", "ops.aten.slice", "narrow", "diagonal", "Tensor.unfold", "t"]
ENTRIES += [
    Entry(f"{each.name.split('.')[-1]}_copy", each.reference, each.calls, errors=each.errors)
    for each in ENTRIES
    if each.name in _COPIED
]
