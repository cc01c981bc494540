import ml_dtypes
import numpy as np
import pytest

from opweave.kernels.elementwise import copy, map_kernel
from opweave.native import math

F16, F32, F64, BOOL, I64 = map(np.dtype, ("f2", "f4", "f8", "?", "i8"))


def scaled_sum(x, y, alpha):
    return x + y * alpha


def scattered(rng, shape):
    """An array of `shape` whose axes are permuted, stepped and reversed at random."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    sizes = [shape[axis] * abs(steps[axis]) for axis in order]
    base = rng.integers(-99, 99, sizes).astype(F32).transpose(np.argsort(order))
    return base[(*(slice(None, None, step) for step in steps), ...)]


def test_any_layout_matches_numpy(target):
    rng, run = np.random.default_rng(0), map_kernel(scaled_sum, (F32, F32, float), F32, F32)
    shapes = [tuple(rng.choice([1, 2, 3, 17], rng.integers(5))) for _ in range(300)]
    for shape in [*shapes, (0,), (3, 0, 2), *[(100_003,), (7, 33, 601), (5001, 3, 3)] * 5]:
        out = scattered(rng, shape)
        x, y = (
            scattered(rng, [n if rng.random() < 0.8 else 1 for n in shape[rng.integers(2) :]])
            for _ in range(2)
        )
        run(out, x, y, 2.0)
        np.testing.assert_array_equal(out, np.broadcast_to(x + 2 * y, shape))


def test_in_place_and_highest_rank():
    x = np.arange(24, dtype=F32).reshape((2, 3, 4) + (1,) * 61).T
    expected = x * 4
    map_kernel(scaled_sum, (F32, F32, float), F32, F32)(x, x, x, 3)
    assert np.array_equal(x, expected)


@pytest.mark.parametrize("shape", [(4,), (2, 2, 3), (0,), (3, 3)])
def test_shapes_that_do_not_broadcast_are_refused(shape):
    out = np.zeros((2, 3), F32)
    with pytest.raises(ValueError, match="broadcast"):
        map_kernel(scaled_sum, (F32, F32, float), F32, F32)(out, out, np.ones(shape, F32), 1)
    assert not out.any()


def test_each_operand_has_its_own_compute_type(target):
    condition, x, out = np.arange(37) % 3 == 0, np.arange(37), np.empty(37, F16)
    map_kernel(math.where, (BOOL, I64, int), (BOOL, F32, F32), F16)(out, condition, x, -5)
    np.testing.assert_array_equal(out, np.where(condition, x, -5))


def test_operands_are_rounded_to_a_half_precision_compute_type():
    out = np.empty(3, BOOL)
    map_kernel(lambda x, y: x == y, (F16, float), F16, BOOL)(out, np.array([0.1, 1, 0], F16), 0.1)
    assert out.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("f4", "f4"),
        ("i8", "f4"),
        ("f4", ml_dtypes.bfloat16),
        ("f2", "?"),
        ("f4", "u1"),
        ("c8", "c8"),
        ("c8", "c16"),
    ],
)
@pytest.mark.parametrize("batch", [1, 40])
def test_copy_converts_like_numpy_at_every_size(source, out, batch):
    x = np.random.default_rng(1).normal(0, 300, (batch, 9, 3, 32)).astype(source).swapaxes(1, 2)
    result = np.empty(x.shape, out)
    copy(result, x)
    np.testing.assert_array_equal(result, x.astype(out))


def test_copy_between_overlapping_arrays():
    x = np.arange(50_000, dtype=F32)
    copy(x[1:], x[:-1])
    np.testing.assert_array_equal(x[1:], np.arange(49_999))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((131, 67), (1, 0)),
        ((3, 70, 7, 7), (0, 2, 3, 1)),
        ((17, 2, 33, 16), (3, 1, 0, 2)),
        ((3, 3000), (1, 0)),
        ((3000, 3), (1, 0)),
    ],
)
def test_transposing_copies_stay_inside_their_output(shape, order, dtype):
    source = np.random.default_rng(0).integers(1, 200, shape).astype(dtype).transpose(order)
    for margin in (0, 1):
        memory = np.zeros([2, *(size + margin for size in source.shape)], dtype)
        out = memory[:, *map(slice, source.shape)]
        copy(out, source)
        np.testing.assert_array_equal(out, [source, source])
        assert np.count_nonzero(memory) == 2 * source.size
