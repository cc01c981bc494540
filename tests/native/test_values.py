import operator

import ml_dtypes
import numpy as np
import pytest

from opweave import native
from opweave.kernels.elementwise import map_kernel
from opweave.native import array_arg, f32, kernel

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
BITWISE = ["and_", "or_", "xor", "lshift", "rshift"]


def edge_cases(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        return np.array([0.0, -0.0, 0.1, 1, -1, 2.5, -7, 1e30, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    small = np.array([0, 1, -1, 2, -2, 7, -7, 8, 63, 64]).astype(dtype)
    return np.append(small, np.array([limits.min, limits.max], dtype))


@kernel
def apply_each(names, dtype, results):
    x, y = (array_arg(name, dtype, 1) for name in "xy")
    outs = [
        array_arg(name, out, 1, writable=True) for name, out in zip(names, results, strict=True)
    ]
    for index in native.loop(x.shape[0]):
        for name, out in zip(names, outs, strict=True):
            result = getattr(operator, name)(x.data[index], y.data[index])
            assert result.type.dtype == out.data.dtype
            out.data[index] = result


@pytest.mark.parametrize("dtype", [np.dtype(code) for code in "?bBlLfd"], ids=str)
def test_operators_mean_what_numpys_mean(dtype):
    names = ARITHMETIC + (BITWISE if dtype.kind != "f" else [])
    if dtype.kind == "b":
        names = [name for name in names if name not in ("sub", "lshift", "rshift")]
    x, y = (grid.flatten() for grid in np.meshgrid(edge_cases(dtype), edge_cases(dtype)))
    with np.errstate(all="ignore"):
        expected = [getattr(operator, name)(x, y) for name in names]
    outs = [np.empty_like(array) for array in expected]
    apply_each(tuple(names), dtype, tuple(out.dtype for out in outs))(x, y, *outs)
    for name, out, wanted in zip(names, outs, expected, strict=True):
        assert repr(out.tolist()) == repr(wanted.tolist()), name


def convert(x, dtype):
    out = np.empty(x.shape, dtype)
    map_kernel(operator.pos, (x.dtype,), x.dtype, out.dtype)(out, x)
    return out


def test_float_to_integer_saturates(target):
    x = np.array([np.nan, np.inf, -np.inf, 300, -1.9, 1.9], "f4")
    assert convert(x, "i1").tolist() == [0, 127, -128, 127, -1, 1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_storage_rounds_to_nearest_even(target, dtype):
    every = np.arange(2**16, dtype="u2").view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype("f4")
        ties = (wide[:-1] / 2 + wide[1:] / 2).view("u4")
        extremes = np.array([65519, 65520, 1e38, 3.4e38, 1e-45], "f4").view("u4")
        x = np.concatenate([ties - 1, ties, ties + 1, wide.view("u4"), extremes]).view("f4")
        np.testing.assert_array_equal(convert(every, "f4"), wide)
        np.testing.assert_array_equal(convert(x, dtype).astype("f4"), x.astype(dtype).astype("f4"))


@pytest.mark.parametrize("source", ["f8", "i8", "u1", "?"])
def test_float16_needs_no_library_routine(target, source):
    x = np.arange(40).astype(source)
    np.testing.assert_array_equal(convert(convert(x, "f2"), source), x)


def test_operations_across_lanes(target):
    lanes = target.lanes(f32)

    @kernel
    def summarise():
        x, out = array_arg("x", f32, 2), array_arg("out", f32, 2, writable=True)
        rows = [x.at(row).load(lanes) for row in range(lanes)]
        for row, column in enumerate(native.transpose(rows)):
            out.at(row).store(column)
        for index, fold in enumerate([native.reduce_sum, native.reduce_max, native.reduce_min]):
            out.at(lanes)[index] = fold(rows[0])
        out.at(lanes)[3] = native.reduce_max(rows[1])

    x = np.arange(lanes * lanes, dtype="f4").reshape(lanes, lanes)
    x[1, 2], out = np.nan, np.zeros((lanes + 1, lanes), "f4")
    summarise()(x, out)
    np.testing.assert_array_equal(out[:-1], x.T)
    np.testing.assert_array_equal(out[-1, :4], [x[0].sum(), lanes - 1, 0, np.nan])


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_masked_and_strided_access(target, dtype):
    @kernel
    def move():
        x, out = array_arg("x", dtype, 1), array_arg("out", dtype, 2, writable=True)
        mask = native.first_lanes(3, 4)
        x.data.prefetch()
        out.at(0).store(x.data.load(4, mask, fill=-np.inf))
        out.at(1).store(x.data.load(4, mask, fill=9, stride=2))
        out.at(2).store(x.data[3 - native.iota(4)], mask)
        out.at(3).store(x.data.load(2), stride=3)
        out.at(3, 1).store(x.data.load(1, mask[3], fill=7), mask[0])

    out = np.zeros((4, 4), dtype)
    move()(np.arange(1, 6, dtype=dtype), out)
    assert out.tolist() == [[1, 2, 3, -np.inf], [1, 3, 5, 9], [4, 3, 2, 0], [1, 7, 0, 2]]
