import ml_dtypes
import numpy as np
import pytest

from opweave.kernels import reduce, sort

AWKWARD = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, -2.0]


def expected_order(x, descending):
    def key(row):
        return lambda index: (True, 0) if row[index] != row[index] else (False, row[index])

    rows = x.tolist() if x.dtype.kind in "biu" else x.astype(float).tolist()
    return np.array([sorted(range(len(row)), key=key(row), reverse=descending) for row in rows])


def draw(dtype, length):
    rng = np.random.default_rng(length)
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        return rng.choice(np.array([limits.min, limits.max, 0, 1, 2], dtype), (3, length))
    values = rng.standard_normal((3, length))
    values[0] = rng.choice(AWKWARD, length)
    values[1, 2] = np.nan
    return values.astype(dtype)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("length", [12, 900])
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.int32, np.uint32, np.int64, np.uint8]
)
def test_orders_are_stable_with_nan_as_the_largest(dtype, length, descending):
    x = draw(dtype, length)
    expected = expected_order(x, descending)
    np.testing.assert_array_equal(sort.order(x, descending), expected)
    for count in (0, 1, 7, length):
        np.testing.assert_array_equal(sort.leading(x, count, descending), expected[:, :count])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_compiled_selection_is_the_start_of_the_order(target, monkeypatch, dtype, descending):
    monkeypatch.setattr(reduce, "NATIVE_FROM", 1)
    for x in (draw(dtype, 12), draw(dtype, 901), np.sort(draw(dtype, 600))[:, ::2]):
        expected = expected_order(x, descending)
        for count in (1, 7, min(x.shape[1], 128)):
            np.testing.assert_array_equal(sort.leading(x, count, descending), expected[:, :count])


def test_compiled_selection_refuses_more_than_a_row_has():
    x = draw(np.float32, 12)
    with pytest.raises(ValueError, match="does not fit"):
        sort.select_leading(x.dtype, True)(np.empty((3, 13), np.int64), x)


def test_compiled_selection_compares_vectors_on_arm():
    lines = sort.select_leading.assembly("neon", np.dtype(np.float32), True).splitlines()
    assert any("fcm" in line and ".4s" in line for line in lines)


@pytest.mark.parametrize("side", ["left", "right"])
def test_insertion_points_of_many_rows_match_those_of_each(side):
    rows, values = np.sort(draw(np.float32, 37)), draw(np.float32, 20)
    expected = [row.searchsorted(each, side) for row, each in zip(rows, values, strict=True)]
    np.testing.assert_array_equal(sort.insertion_points(rows, values, side == "right"), expected)
