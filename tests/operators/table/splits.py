import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call
from tests.operators.table.views import refused, view_entry


def split(x, sizes, dim=0):
    cuts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return np.split(x, cuts, dim)


def chunk(x, chunks, dim=0):
    return split(x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x] * chunks


def unbind(x, dim=0):
    return list(np.moveaxis(x, dim, 0))


EVEN = [call(T(5, 2), 2), call(T(2, 6), 3, -1), call(T(3), 7), call(T(0, 2), 1)]
LISTED = [call(T(2, 5), [1, 0, 4], 1), call(T(3, 2), (2, 1))]
CHUNKS = [call(T(5, 2), 3), call(T(2, 6), 4, -1), call(T(0), 2)]
BAD_SIZES = refused(call(T(3), [1, 1]), call(T(3), [4, -1]), call(T(), [1]))

ENTRIES = [
    view_entry("split", split, EVEN + LISTED, BAD_SIZES + refused(call(T(3), 0), call(T(3), -1))),
    view_entry("split_with_sizes", split, LISTED, BAD_SIZES),
    view_entry("chunk", chunk, CHUNKS, refused(call(T(3), 0))),
    view_entry("unsafe_split", split, EVEN),
    view_entry("unsafe_split_with_sizes", split, LISTED),
    view_entry("unsafe_chunk", chunk, CHUNKS),
    view_entry("unbind", unbind, [call(T(3, 2)), call(T(2, 3), -1)], [(IndexError, call(T()))]),
    view_entry(
        "tensor_split",
        np.array_split,
        [call(T(7, 2), 3), call(T(2), 4), call(T(2, 5), [3, 1, -1, 9], 1)],
        refused(call(T(3), 0), call(T(3), T(values=[1.0]))),
    ),
    Entry(
        "tensor_split",
        lambda x, cuts: np.array_split(x, cuts.tolist()),
        [call(T(5), T(values=cuts, dtype=torch.int64)) for cuts in (2, [1, 3])],
        aliases=True,
        needs_data=True,
    ),
    view_entry("hsplit", np.hsplit, [call(T(4), 2), call(T(2, 4), [1])], refused(call(T(3), 2))),
    view_entry("vsplit", np.vsplit, [call(T(4, 2), 2)], refused(call(T(4), 2))),
    view_entry("dsplit", np.dsplit, [call(T(1, 2, 4), [1, 2])], refused(call(T(1, 1, 2), 0))),
    Entry("ops.aten.split_copy", split, EVEN),
    Entry("ops.aten.split_with_sizes_copy", split, LISTED),
    Entry("ops.aten.unbind_copy", unbind, [call(T(3, 2), 1)]),
]
