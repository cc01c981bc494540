import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, FLOATS, Entry, T, always, call
from tests.operators.table.views import refused, sliced

MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def counts(values):
    return T(values=values, dtype=torch.int64)


def padded(x, pad, mode="constant", value=0):
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        widths = [(0, 0)] * x.ndim
        widths[-1 - index] = (max(before, 0), max(after, 0))
        extra = {"constant_values": value} if mode == "constant" else {}
        x = np.pad(x, widths, MODES[mode], **extra)
        x = sliced(x, -1 - index, max(-before, 0), min(after, 0) or None)
    return x


def pixel_shuffle(x, r):
    out = np.empty((*x.shape[:-3], x.shape[-3] // r**2, x.shape[-2] * r, x.shape[-1] * r))
    for i, j in np.ndindex(r, r):
        out[..., i::r, j::r] = x[..., i * r + j :: r * r, :, :]
    return out


def pixel_unshuffle(x, r):
    planes = np.stack([x[..., i::r, j::r] for i, j in np.ndindex(r, r)], -3)
    return planes.reshape(*x.shape[:-3], -1, *planes.shape[-2:])


def channel_shuffle(x, groups):
    return x[:, np.arange(x.shape[1]).reshape(groups, -1).T.ravel()]


def diag_embed(x, offset=0, dim1=-2, dim2=-1):
    return np.moveaxis(np.apply_along_axis(np.diag, -1, x, offset), (-2, -1), (dim1, dim2))


def scatter(view):
    def reference(x, src, *where):
        places = np.arange(x.size).reshape(x.shape)
        x.reshape(-1)[view(places, *where)] = src
        return x

    return reference


MATRICES = [call(T(3, 4)), call(T(2, 4, 3), -1), call(T(3, 3), 1), call(T(2, 2), 9), call(T(0, 2))]

ENTRIES = [
    Entry(
        "flip",
        np.flip,
        [call(T(2, 3, 4), (0, -1)), call(T(3), ()), call(T(100, 90), [1])],
        EVERYTHING,
        errors=refused(call(T(2, 3), (0, -2))),
    ),
    Entry("fliplr", np.fliplr, [call(T(2, 3))], errors=refused(call(T(3)))),
    Entry("flipud", np.flipud, [call(T(3))], errors=refused(call(T()))),
    Entry(
        "rot90",
        np.rot90,
        [call(T(2, 3)), *(call(T(2, 3, 4), k, (2, 0)) for k in range(-1, 5))],
        errors=refused(call(T(3)), call(T(2, 2), 1, (0, -2))),
    ),
    Entry(
        "roll",
        np.roll,
        [call(T(2, 3), 4), call(T(2, 5), (-7, 2), (1, 0)), call(T(0, 2), 1, 0), call(T(), 1)],
        EVERYTHING,
        errors=refused(call(T(2, 3), (1, 1)), call(T(2, 3), 1, (0, 1))),
    ),
    Entry(
        "Tensor.repeat",
        lambda x, *repeats: np.tile(x, repeats),
        [call(T(2, 1), 2, 1, 3), call(T(2, 3), 1, 1), call(T(2), 0), call(T(), 2)],
        EVERYTHING,
        errors=refused(call(T(2, 3), 2), call(T(2), -1)),
    ),
    Entry("tile", np.tile, [call(T(2, 3), (2,)), call(T(2), (2, 2))]),
    Entry(
        "Tensor.repeat_interleave",
        lambda x, repeats, dim=None, output_size=None: np.repeat(x, repeats, dim),
        [
            call(T(2, 3), 2),
            call(T(2, 3), 3, -2),
            call(T(2), 0),
            call(T(2, 3), counts([2, 0, 1]), 1, output_size=3),
            call(T(2), counts(2), output_size=4),
        ],
        errors=refused(
            call(T(2), -1),
            call(T(2), 2, output_size=3),
            call(T(2), counts([1, 2, 3])),
            call(T(2), counts([1, -1])),
            call(T(2), counts([1, 1]), output_size=3),
            call(T(4), counts([2**62] * 4)),
        ),
    ),
    Entry(
        "ops.aten.repeat_interleave",
        lambda repeats: np.repeat(np.arange(len(repeats)), repeats),
        [call(T(4, low=0)), call(T(0))],
        (torch.int64, torch.int32),
        needs_data=True,
    ),
    Entry(
        "pixel_shuffle",
        pixel_shuffle,
        [call(T(2, 8, 2, 3), 2), call(T(9, 1, 2), 3)],
        errors=refused(call(T(3, 2, 2), 2), call(T(4, 2), 2), call(T(4, 2, 2), 0)),
    ),
    Entry(
        "pixel_unshuffle",
        pixel_unshuffle,
        [call(T(2, 2, 4, 6), 2), call(T(1, 3, 3), 3)],
        errors=refused(call(T(1, 3, 2), 2)),
    ),
    Entry(
        "channel_shuffle",
        channel_shuffle,
        [call(T(2, 6, 2), 2)],
        errors=refused(call(T(1, 3, 1), 2)),
    ),
    Entry(
        "constant_pad_nd",
        lambda x, pad, value=0: padded(x, pad, "constant", value),
        [call(T(2, 3), (1, 2), 1), call(T(3, 4), (-1, 2, 1, -2)), call(T(0), (1, 1))],
        EVERYTHING,
        errors=refused(call(T(3), (1,)), call(T(3), (1, 1, 1, 1)), call(T(3), (-2, -2))),
    ),
    Entry(
        "ops.aten.pad",
        padded,
        [
            call(T(3), (1, 0), "constant", 2.5),
            *(call(T(2, 4), (3, 1), mode) for mode in MODES),
            *(call(T(1, 2, 3, 4), (0, 2, 2, 1), mode) for mode in MODES),
            *(call(T(1, 2, 2, 3), (1, 1, 1, 0, 0, 1), mode) for mode in MODES),
            *(call(T(2, 4), (-2, 3), mode) for mode in ("reflect", "replicate")),
        ],
        errors=[
            *refused(call(T(1, 3), (3, 0), "reflect"), call(T(1, 3), (4, 0), "circular")),
            *refused(call(T(1, 3), (1, 1), "reflect", 1.0), call(T(1, 0), (1, 1), "replicate")),
            (NotImplementedError, call(T(3), (1, 1), "reflect")),
            (NotImplementedError, call(T(1, 3), (1, 1), "mirror")),
        ],
    ),
    Entry(
        "ops.aten.reflection_pad1d", lambda x, p: padded(x, p, "reflect"), [call(T(1, 3), (2, 1))]
    ),
    Entry("tril", np.tril, MATRICES, EVERYTHING, errors=refused(call(T(3)))),
    Entry("triu", np.triu, MATRICES, EVERYTHING, errors=refused(call(T(3)))),
    Entry("diag", np.diag, [call(T(3), -1), call(T(3, 4), 1)], errors=refused(call(T()))),
    Entry("diagflat", np.diagflat, [call(T(2, 2), 1), call(T())]),
    Entry("diag_embed", diag_embed, [call(T(2, 3)), call(T(2, 3), -1, 2, 0)], EVERYTHING),
    Entry("trace", np.trace, [call(T(3, 4))], errors=refused(call(T(3)))),
    Entry("trace", np.trace, [call(T(3, 4))], (torch.int32,), always(torch.int64)),
    Entry(
        "select_scatter",
        scatter(lambda x, dim, index: x.take(index, dim)),
        [call(T(2, 3), T(2), 1, -1)],
        errors=refused(call(T(2, 3), T(1), 1, 0)),
    ),
    Entry("slice_scatter", scatter(sliced), [call(T(2, 6), T(2, 2), 1, 1, 5, 2)]),
    Entry("diagonal_scatter", scatter(np.diagonal), [call(T(3, 2, 4), T(2, 3), 1, 0, 2)], FLOATS),
]
