import math as reference

import numpy as np
import pytest

from opweave.kernels.elementwise import map_kernel
from opweave.native import math

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3.25, 20, 1e-40, np.inf, -np.inf, np.nan]
UNARY = [
    "abs",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "sqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "signbit",
    "isnan",
    "isinf",
    "isfinite",
]
BINARY = ["minimum", "maximum", "atan2", "pow", "fmod", "hypot", "copysign", "nextafter"]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def natively(formula, *arrays, out=None):
    dtype = arrays[0].dtype
    result = np.empty(arrays[0].shape, out or dtype)
    map_kernel(formula, (dtype,) * len(arrays), dtype, result.dtype)(result, *arrays)
    return result


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin", "cos"])
def test_inline_functions_are_within_two_ulp(target, name):
    sweep = np.arange(0, 2**32, 20011).astype("u4").view("f4")
    x = np.concatenate([sweep, np.linspace(-110, 110, 50_000), SPECIAL], dtype="f4")
    exact = (np.vectorize(reference.erf) if name == "erf" else getattr(np, name))(x.astype("f8"))
    result, rounded = natively(getattr(math, name), x), exact.astype("f4")
    finite = np.isfinite(rounded)
    assert (abs(result - exact) / np.spacing(abs(rounded)))[finite].max() < 2
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(result[exact == 0]), np.signbit(exact[exact == 0]))


def test_float64_exp_of_nonpositive_arguments(target):
    x = -np.geomspace(1e-9, 708, 5001)
    np.testing.assert_allclose(natively(math.exp_nonpositive, x), np.exp(x), 5e-16)
    edges = np.array([-np.inf, -710, np.nan, 0])
    np.testing.assert_array_equal(natively(math.exp_nonpositive, edges), [0, 0, np.nan, 1])


def test_exp_of_nonpositive_arguments(target):
    x = np.linspace(-87, 0, 10_001, dtype="f4")
    np.testing.assert_allclose(natively(math.exp_nonpositive, x), np.exp(x.astype("f8")), 2e-7)
    edges = np.array([-np.inf, -1e30, -100, np.nan, 0], "f4")
    np.testing.assert_array_equal(natively(math.exp_nonpositive, edges), [0, 0, 0, np.nan, 1])


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_values_and_arrays_agree(name):
    x = np.array(SPECIAL, "f8" if name in ("exp", "log", "tanh", "sin", "hypot") else "f4")
    operands = np.meshgrid(x, x) if name in BINARY else [x]
    expected = getattr(math, name)(*operands)
    assert expected.dtype in (x.dtype, bool)
    result = natively(getattr(math, name), *operands, out=expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=5e-7)


@pytest.mark.parametrize("name", ["erf", "erfc", "lgamma"])
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_functions_that_numpy_lacks(name, dtype):
    x = np.array([[0.25, 1.5], [-0.5, 2.25]], dtype).T
    expected = np.vectorize(getattr(reference, name))(x).astype(dtype)
    np.testing.assert_allclose(getattr(math, name)(x), expected, rtol=1e-14, strict=True)


def test_integer_power_and_remainder():
    x, y = np.array([[2, 2, -1, -1, 1, 0, 3, -7, 5], [10, -1, -3, -2, -5, 0, 2, 2, 0]], "i4")
    powers = [1024, 0, -1, 1, 1, 1, 9, 49, 1]
    assert natively(math.pow, x, y).tolist() == math.pow(x, y).tolist() == powers
    assert natively(math.fmod, x, y).tolist() == math.fmod(x, y).tolist()


def test_one_formula_serves_values_arrays_and_numbers():
    def hardswish(x):
        return x * math.clamp(x + 3, 0, 6) / math.sqrt(36) + math.cast_like(x > 9, x)

    x = np.array([-4, -1.5, 3, 10, np.nan], "f4")
    expected = np.array([0, -0.375, 3, 11, np.nan], "f4")
    np.testing.assert_array_equal(natively(hardswish, x), expected)
    np.testing.assert_array_equal(hardswish(x), expected, strict=True)
    assert hardswish(3.0) == 3
    assert [math.kind(item) for item in (x, 1, True, 1j, np.uint8(1))] == list("fibcu")


def test_the_normal_distribution_function(target):
    x = np.concatenate([np.linspace(-9, 9, 100001), [-np.inf, -1e30, 1e30, np.inf, np.nan]])
    x = x.astype(np.float32)
    exact = np.vectorize(lambda each: reference.erfc(-each / 2**0.5) / 2)(x.astype("f8"))
    np.testing.assert_allclose(natively(math.normal_cdf, x), exact, rtol=0, atol=1.5e-7)


def test_softmax_weights(target):
    x = np.linspace(-87, 0, 100001, dtype=np.float32)
    error = np.abs(natively(math.softmax_weight, x) / np.exp(x.astype("f8")) - 1)
    assert (error < 3e-7 - 1e-7 * x).all()
    edges = np.array([-88.5, -1e30, -np.inf, np.nan, 0], np.float32)
    np.testing.assert_array_equal(natively(math.softmax_weight, edges), [0, 0, 0, np.nan, 1])
