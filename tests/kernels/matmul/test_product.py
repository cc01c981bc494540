import ml_dtypes
import numpy as np
import pytest

from opweave.kernels.matmul import matmul
from opweave.kernels.matmul.blocked import blocked_product
from opweave.kernels.matmul.skinny import dot_product, row_sum_product
from opweave.native import threads

FLOAT32 = np.dtype(np.float32)
SIZES = (1, 2, 3, 5, 8, 9, 16, 31, 33, 48, 64, 70, 130)
LAYOUTS = ("rows", "rows", "columns", "columns", "gaps", "reversed", "repeated")


def integers(rng, shape, dtype=FLOAT32, layout="rows"):
    """Small whole numbers, whose sums are exact in any order."""
    if layout == "columns" and len(shape) >= 2:
        return integers(rng, (*shape[:-2], shape[-1], shape[-2]), dtype).mT
    if layout == "gaps" and shape:
        return integers(rng, (*shape[:-1], 2 * shape[-1]), dtype)[..., ::2]
    values = np.asarray(rng.integers(-4, 5, shape)).astype(dtype)
    if layout == "repeated" and shape:
        return np.broadcast_to(values[..., :1], shape)
    return np.flip(values) if layout == "reversed" and shape else values


def expected(a, b, bias=None):
    product = np.einsum("...ik,...kj->...ij", a.astype(np.float64), b.astype(np.float64))
    return (product if bias is None else product + bias.astype(np.float64)).astype(a.dtype)


def check_random_products(dtype, count):
    rng = np.random.default_rng(0)
    batches = [((), ()), ((), ()), ((3,), (3,)), ((2, 1), (3,)), ((2,), ()), ((), (2,))]
    for _ in range(count):
        m, k, n = map(int, rng.choice(SIZES, 3))
        left, right = batches[rng.integers(len(batches))]
        shape = (*np.broadcast_shapes(left, right), m, n)
        a = integers(rng, (*left, m, k), dtype, rng.choice(LAYOUTS))
        b = integers(rng, (*right, k, n), dtype, rng.choice(LAYOUTS))
        bias_shape = [None, (), (n,), (m, 1), shape][rng.integers(5)]
        bias = None if bias_shape is None else integers(rng, bias_shape, dtype, rng.choice(LAYOUTS))
        out = integers(rng, shape, dtype, rng.choice(LAYOUTS[:-1]))
        assert matmul(a, b, bias, out) is out
        assert np.array_equal(out, expected(a, b, bias)), (a.shape, a.strides, b.shape, b.strides)


def test_any_shapes_and_strides(target):
    check_random_products(FLOAT32, 400)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_other_dtypes_are_rounded_once(dtype):
    check_random_products(np.dtype(dtype), 200)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1001, 5000), (7, 803, 1100), (20, 13001, 70), (600, 1700, 67), (50, 40, 1300)],
)
def test_sizes_of_several_blocks(target, m, k, n, layout):
    rng = np.random.default_rng(1)
    a, b, bias = integers(rng, (m, k)), integers(rng, (k, n), layout=layout), integers(rng, (n,))
    assert np.array_equal(matmul(a, b, bias), a @ b + bias)


def test_nothing_outside_the_result_is_written(target):
    rng = np.random.default_rng(2)
    for m, n in [(1, 37), (7, 37), (13, 37), (13, 3)]:
        frame = np.full((m + 8, n + 70), 99, FLOAT32)
        a, b = integers(rng, (m, 40)), integers(rng, (40, n))
        matmul(a, b, out=frame[1 : m + 1, 1 : n + 1])
        assert np.array_equal(frame, np.pad(a @ b, ((1, 7), (1, 69)), constant_values=99))


@pytest.mark.parametrize("m", [1, 6, 100, 817])
def test_threads_do_not_change_the_rounding(m):
    rng = np.random.default_rng(3)
    a, b = rng.standard_normal((m, 2000), FLOAT32), rng.standard_normal((2000, 200), FLOAT32)
    before, results = threads.get_num_threads(), []
    try:
        for count in (1, 3):
            threads.set_num_threads(count)
            results.append(matmul(a, b))
    finally:
        threads.set_num_threads(before)
    assert np.array_equal(*results)
    np.testing.assert_allclose(results[0], expected(a, b), atol=1e-3)


@pytest.mark.parametrize("m", [1, 20])
def test_infinity_stays_in_its_column(m):
    a, b = np.ones((m, 37), FLOAT32), np.ones((37, 41), FLOAT32)
    b[36, 40] = np.inf
    for operand in (b, np.asfortranarray(b)):
        assert matmul(a, operand).tolist() == [[37] * 40 + [np.inf]] * m


def test_empty_operands():
    assert matmul(np.ones((0, 3)), np.ones((3, 2))).shape == (0, 2)
    assert matmul(np.ones((2, 0)), np.ones((0, 2))).tolist() == [[0, 0], [0, 0]]
    assert matmul(np.ones((1, 0)), np.ones((0, 2)), np.array([1.0, 2.0])).tolist() == [[1, 2]]


def test_out_may_be_an_operand():
    a = integers(np.random.default_rng(4), (70, 70))
    wanted = a @ a + a
    assert np.array_equal(matmul(a, a, a, out=a), wanted)


def test_bad_operands_are_refused():
    a = np.ones((2, 3), FLOAT32)
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\)"):
        matmul(a, a)
    with pytest.raises(ValueError, match="shapes"):
        matmul(a, a.T, np.ones(3, FLOAT32))
    with pytest.raises(ValueError, match="out must be"):
        matmul(a, a.T, out=a)
    with pytest.raises(TypeError, match="b must be float32"):
        matmul(a, np.ones((3, 2)))
    with pytest.raises(TypeError, match="int64"):
        matmul(np.ones((2, 2), np.int64), np.ones((2, 2), np.int64))


def test_arm_tile_stays_in_registers():
    blocks = blocked_product.assembly("neon", FLOAT32).split("\n.LBB")
    widest = [block for block in blocks if block.count("fmla") >= 24]
    assert widest
    assert not any("[sp" in block for block in widest)


def test_arm_code_for_few_rows_multiplies_vectors():
    assert "fmla" in dot_product.assembly("neon", FLOAT32, 1)
    assert "fmla" in row_sum_product.assembly("neon", FLOAT32, 1)
