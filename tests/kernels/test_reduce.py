import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave import native
from opweave.kernels import folds, reduce

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)


@pytest.fixture
def always_native(monkeypatch):
    monkeypatch.setattr(reduce, "NATIVE_FROM", 1)
    monkeypatch.setattr(reduce, "_LONGEST_PLAIN_SUM", 0)
    monkeypatch.setattr(reduce, "_LONG_ROW", np.inf)


def normal(*shape, dtype=F32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def assert_close(found, expected):
    np.testing.assert_allclose(np.reshape(found, np.shape(expected)), expected, 2e-5, 2e-4)


def check_sum(x, dims):
    assert_close(reduce.total(x, dims, F32), x.astype(F64).sum(dims))


def check_largest(x, dims):
    exact = x.astype(F64)
    assert_close(reduce.extreme(x, dims, True), exact.max(dims))
    if len(dims) in (1, x.ndim):
        expected = exact.argmax(dims[0] if len(dims) == 1 else None)
        np.testing.assert_array_equal(reduce.extreme_index(x, dims, True).ravel(), expected.ravel())


def check_variance(x, dims):
    exact = x.astype(F64)
    expected = ((exact - exact.mean(dims, keepdims=True)) ** 2).sum(dims)
    assert_close(reduce.squares(x, dims, F64, exact.mean(dims)), expected)


@pytest.mark.parametrize("check", [check_sum, check_largest, check_variance])
def test_every_choice_of_dimensions(target, always_native, check):
    for x in (normal(3, 131, 37), normal(2, 2, 4099)):
        for count in (1, 2, 3):
            for dims in itertools.combinations(range(3), count):
                check(x, dims)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_floats(dtype):
    x = normal(150, 130, dtype=dtype)
    check_sum(x, (0,))
    check_largest(x, (1,))


def test_squares_and_minima():
    x = normal(150, 130)
    for axis in (0, 1):
        assert_close(reduce.squares(x, (axis,), F32), (x.astype(F64) ** 2).sum(axis))
        assert_close(reduce.extreme(x, (axis,), False), x.min(axis))
        np.testing.assert_array_equal(reduce.extreme_index(x, (axis,), False), x.argmin(axis))


def test_any_strides(always_native):
    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(st.lists(st.sampled_from([1, 2, 5, 19]), min_size=1, max_size=4), st.data())
    def check(shape, data):
        axes = range(len(shape))
        cuts = st.sampled_from([slice(None), slice(None, None, 2), slice(1), slice(3)])
        x = normal(*shape)[tuple(data.draw(cuts) for _ in axes)]
        x = np.broadcast_to(
            x, [data.draw(st.sampled_from([1, 3])) if n == 1 else n for n in x.shape]
        )
        x = x.transpose(data.draw(st.permutations(axes)))
        dims = tuple(sorted(data.draw(st.sets(st.sampled_from(axes), min_size=1))))
        for each in (check_sum, check_largest, check_variance):
            each(x, dims)

    check()


def test_nan_wins_and_the_first_of_a_tie_is_found(target, always_native):
    x = np.zeros((140, 4100), F32)
    x[0], x[:, 1] = -np.inf, -np.inf
    x[[7, 139], 4099] = x[5, [20, 4098]] = np.nan
    for dims in [(0,), (1,), (0, 1)]:
        check_largest(x, dims)


@pytest.mark.parametrize("shape", [(1 << 22,), (1 << 21, 2), (8000, 2)])
def test_long_sums_stay_accurate(shape):
    found = reduce.total(np.full(shape, 0.1, F32), (0,), F32)
    np.testing.assert_allclose(found, shape[0] * float(np.float32(0.1)), 3e-6)


def test_the_thread_count_does_not_change_a_bit():
    x, results, before = normal(700, 1100), set(), native.threads.get_num_threads()
    try:
        for count in (1, 2, 3):
            native.threads.set_num_threads(count)
            results.add(
                tuple(reduce.total(x, dims, F32).tobytes() for dims in [(0,), (1,), (0, 1)])
            )
    finally:
        native.threads.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize("loops", [folds.fold_rows, folds.fold_columns])
def test_loops_refuse_an_output_of_the_wrong_shape(loops):
    with pytest.raises(ValueError, match="do not agree"):
        loops("sum", F32, F32, True)(np.empty((1, 1, 1), F32), normal(2, 5, 1))


@pytest.mark.parametrize("loops", [folds.fold_rows, folds.fold_columns])
@pytest.mark.parametrize(("name", "instruction"), [("sum", "fadd"), ("find", "smin")])
def test_loops_are_vector_code_on_arm(loops, name, instruction):
    lines = loops.assembly("neon", name, F32, F32, True).splitlines()
    assert any(instruction in line and ".4s" in line for line in lines)
