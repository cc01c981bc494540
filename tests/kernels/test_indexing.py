"""The native gathers and scatters, on arrays large enough to use them, against NumPy."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from opweave.kernels import indexing

# The indexed array's shape, the axis, the index's shape, and that of its distinct part.
LAYOUTS = [
    ((500,), 0, (70_001,), (70_001,)),
    ((301, 50), 1, (300, 77), (300, 77)),
    ((50, 131), 0, (600, 131), (600, 1)),
    ((3, 50, 37), 1, (3, 700, 37), (1, 700, 1)),
    ((50, 131), 0, (600, 130), (600, 130)),
    ((4, 9, 50, 5, 3), 2, (3, 9, 90, 5, 3), (3, 1, 90, 5, 1)),
    ((5, 7, 50), 2, (5, 6, 900), (5, 6, 900)),
]


def draw(shape, axis, index_shape, distinct, dtype=np.float32):
    rng = np.random.default_rng(0)
    index = np.broadcast_to(rng.integers(0, shape[axis], distinct), index_shape)
    key = list(np.indices(index_shape, sparse=True))
    key[axis] = index
    table, values = (rng.integers(-9, 9, each).astype(dtype) for each in (shape, index_shape))
    return table, index, tuple(key), values


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.complex128])
def test_gather_and_take(layout, dtype):
    table, index, key, _ = draw(*layout, dtype)
    axis = layout[1]
    np.testing.assert_array_equal(indexing.gather(table, axis, index), table[key], strict=True)
    places = np.arange(-50, 50).repeat(20 if table.ndim > 1 else 700).reshape(4, -1)
    for each in (table, np.asfortranarray(table)):
        taken = indexing.take(each, axis, places, from_end=True)
        np.testing.assert_array_equal(taken, table.take(places, axis), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("reduce", "ufunc"), [("sum", np.add), ("amax", np.maximum), (None, None)])
def test_scatter(layout, reduce, ufunc):
    table, index, key, values = draw(*layout)
    values.flat[5] = np.nan
    expected = table.copy()
    if ufunc is None:
        expected[key] = values
    else:
        with np.errstate(invalid="ignore"):
            ufunc.at(expected, key, values)
    with np.errstate(invalid="ignore"):
        indexing.scatter(table, layout[1], index, values, reduce)
    np.testing.assert_array_equal(table, expected)


def test_narrow_floats_are_summed_without_stalling():
    total = np.zeros(1, ml_dtypes.bfloat16)
    indexing.scatter(total, 0, np.zeros(1024, np.int64), np.ones(1024, total.dtype), "sum")
    assert total[0] == 1024


@pytest.mark.parametrize("bad", [-1, 50, 2**62, -(2**63)])
def test_a_bad_index_is_named_and_nothing_is_written(bad):
    table, index = np.zeros(50, np.float32), np.zeros(70_000, np.int64)
    index[-1] = bad
    for attempt in (
        lambda: indexing.take(table, 0, index),
        lambda: indexing.gather(table, 0, index),
        lambda: indexing.scatter(table, 0, index, np.ones(index.shape, np.float32), "sum"),
    ):
        with pytest.raises(IndexError, match=f"index {bad} .* size 50"):
            attempt()
    assert not table.any()


@pytest.mark.parametrize("count", [2, 300])
def test_take_does_not_copy_an_unaligned_table(count):
    table = np.zeros(1 + 4 * 20_000 * 64, np.uint8)[1:].view(np.float32).reshape(-1, 64)
    table[7] = 1
    index = np.full(count, 7)
    indexing.take(table, 0, index)  # compiling allocates too
    tracemalloc.start()
    rows = indexing.take(table, 0, index)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rows == 1).all() and peak < table.nbytes / 10
