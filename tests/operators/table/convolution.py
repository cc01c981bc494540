import numpy as np

import opweave as torch
from tests.operators.table import COMPLEX, FLOATS, Entry, T, call

DTYPES = (*FLOATS, *COMPLEX, torch.int64)


def per_axis(values, rank):
    return np.broadcast_to(values, rank)


def tap_slices(taps, counts, stride, dilation):
    """Each tap, and the positions of the padded, unstrided side that it touches."""
    for tap in np.ndindex(*taps):
        starts = np.multiply(tap, dilation)
        stops = starts + (np.array(counts) - 1) * stride + 1
        yield (..., *tap), (..., *map(slice, starts, stops, stride))


def grouped(array, axis, groups):
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])


def convolution(x, w, bias, stride, padding, dilation, transposed, extra, groups):
    rank = w.ndim - 2
    if x.ndim == rank + 1:
        return convolution(x[None], w, bias, stride, padding, dilation, transposed, extra, groups)[
            0
        ]
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    reach = dilation * (np.array(w.shape[2:]) - 1)
    if isinstance(padding, str):
        before, after = (reach // 2, reach - reach // 2) if padding == "same" else (0 * reach,) * 2
    else:
        before = after = per_axis(padding, rank)
    filters = grouped(w, 0, groups)
    if transposed:
        sizes = (np.array(x.shape[2:]) - 1) * stride + reach + 1 + extra
        out = np.zeros((len(x), groups, w.shape[1], *sizes), x.dtype)
        for tap, places in tap_slices(w.shape[2:], x.shape[2:], stride, dilation):
            out[places] += np.einsum("ngi...,gio->ngo...", grouped(x, 1, groups), filters[tap])
        out = out[..., *map(slice, before, sizes - after)]
    else:
        x = grouped(np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)]), 1, groups)
        sizes = (np.array(x.shape[3:]) - reach - 1) // stride + 1
        out = sum(
            np.einsum("ngi...,goi->ngo...", x[places], filters[tap])
            for tap, places in tap_slices(w.shape[2:], sizes, stride, dilation)
        )
    out = out.reshape(len(x), groups * out.shape[2], *out.shape[3:])
    return out if bias is None else out + bias.reshape(-1, *[1] * rank)


def ordinary(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1):
    return convolution(x, w, bias, stride, padding, dilation, False, 0, groups)


def transposed(x, w, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    return convolution(x, w, bias, stride, padding, dilation, True, output_padding, groups)


IMAGE, FILTERS = T(2, 4, 6, 5), T(6, 4, 3, 2)
ENTRIES = [
    Entry(
        "conv1d",
        ordinary,
        [
            call(T(2, 4, 9), T(6, 2, 3), T(6), 2, 1, 2, 2),
            call(T(3, 7), T(2, 3, 4), padding="same"),
            call(T(0, 3, 7), T(2, 3, 4), T(2)),
            call(T(2, 0, 7), T(2, 0, 4), T(2)),
        ],
        DTYPES,
    ),
    Entry(
        "conv2d",
        ordinary,
        [
            call(IMAGE, FILTERS, T(6), (2, 1), (1, 2)),
            call(IMAGE, FILTERS, padding="valid", dilation=2),
            call(IMAGE, T(4, 1, 3, 3), T(4), 2, 1, groups=4),
            call(IMAGE, T(3, 4, 1, 1), stride=3),
        ],
        DTYPES,
        errors=[
            (RuntimeError, call(T(4, 6), FILTERS)),
            (RuntimeError, call(T(2, 3, 6, 5), FILTERS)),
            (RuntimeError, call(T(2, 4, 2, 5), FILTERS)),
            (RuntimeError, call(IMAGE, FILTERS, T(5))),
            (RuntimeError, call(IMAGE, T(6, 4, 3, 2, dtype=torch.int32))),
            (RuntimeError, call(IMAGE, T(6, 4, 0, 2))),
            (RuntimeError, call(IMAGE, T(6, 1, 3, 2), groups=4)),
            (RuntimeError, call(IMAGE, FILTERS, groups=0)),
            (RuntimeError, call(IMAGE, FILTERS, stride=0)),
            (RuntimeError, call(IMAGE, FILTERS, stride=(1, 1, 1))),
            (RuntimeError, call(IMAGE, FILTERS, padding=-1)),
            (RuntimeError, call(IMAGE, FILTERS, padding=2**62, dilation=2**62)),
            (RuntimeError, call(IMAGE, FILTERS, padding="full")),
            (RuntimeError, call(IMAGE, FILTERS, padding="same", stride=2)),
        ],
    ),
    Entry("conv3d", ordinary, [call(T(1, 2, 4, 3, 5), T(3, 2, 2, 3, 2), T(3), 2, 1)], DTYPES),
    Entry(
        "conv_transpose1d",
        transposed,
        [
            call(T(2, 4, 5), T(4, 3, 3), T(6), 2, 1, 1, 2),
            call(T(2, 5), T(2, 3, 2), None, 1, 0, 2, 1, 3),
            call(T(1, 2, 4), T(2, 2, 2), T(2), 4, 3),
        ],
        DTYPES,
        errors=[
            (RuntimeError, call(T(1, 2, 4), T(2, 2, 2), output_padding=1)),
            (RuntimeError, call(T(1, 2, 4), T(2, 2, 2), padding=3)),
        ],
    ),
    Entry(
        "conv_transpose2d",
        transposed,
        [
            call(T(2, 3, 3, 4), T(3, 2, 3, 2), T(2), (2, 3), (1, 0), dilation=2),
            call(T(1, 4, 3, 3), T(4, 1, 3, 3), stride=2, groups=4),
        ],
        DTYPES,
    ),
    Entry("conv_transpose3d", transposed, [call(T(1, 2, 2, 3, 2), T(2, 3, 2, 2, 2), T(3), 2)]),
    Entry(
        "convolution",
        convolution,
        [call(IMAGE, FILTERS, None, [2], [1], [1], False, [0], 1)],
    ),
]
