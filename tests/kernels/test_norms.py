import ml_dtypes
import numpy as np
import pytest

from opweave.kernels.norms import norm_kernel, normalise, normalise_backward

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def reference(x, weight, bias, centred):
    x = x.astype(float)
    deviation = x - x.mean(-1, keepdims=True) * centred
    return deviation / np.sqrt((deviation**2).mean(-1, keepdims=True) + 1e-5) * weight + bias


@pytest.mark.parametrize("centred", [True, False])
def test_rows_of_any_length(target, centred):
    rng = np.random.default_rng(0)
    for rows, length in [(1, 1), (3, 5), (0, 4), (200, 151)]:
        x = rng.standard_normal((length, rows), np.float32).T
        weight, bias = rng.standard_normal((2, length), np.float32)
        out, means, scales = normalise(x, 1, weight, bias, 1e-5, FLOAT32, centred=centred)
        np.testing.assert_allclose(out, reference(x, weight, bias, centred), atol=1e-5)
        np.testing.assert_allclose((x - means) * scales, reference(x, 1, 0, centred), atol=1e-5)


def test_a_large_mean_does_not_swamp_the_variance():
    x = (1e4 + np.random.default_rng(1).standard_normal((4, 768))).astype(np.float32)
    out, _, _ = normalise(x, 1, None, None, 1e-5, FLOAT32, centred=True)
    np.testing.assert_allclose(out, reference(x, 1, 0, True), atol=3e-3)


def test_a_constant_row_gives_zeros():
    x = np.full((2, 777), 12345.678, np.float32)
    assert not normalise(x, 1, None, None, 1e-12, FLOAT32, centred=True)[0].any()


def test_misaligned_arrays_are_accepted():
    x = np.frombuffer(bytearray(17), np.float32, offset=1)
    x[:] = [1, 3, 1, 3]
    out, _, _ = normalise(x, 1, x, x, 0.0, FLOAT32, centred=True)
    np.testing.assert_array_equal(out, [0, 6, 0, 6])


def test_bfloat16_with_float32_parameters_over_two_axes():
    rng = np.random.default_rng(2)
    x = rng.standard_normal((3, 4, 5)).astype(ml_dtypes.bfloat16)
    weight = rng.standard_normal((4, 5), np.float32)
    out, means, _ = normalise(x, 2, weight, None, 1e-5, FLOAT32, centred=True)
    assert (out.dtype, means.shape) == (x.dtype, (3, 1, 1))
    wanted = reference(x.reshape(3, 20), weight.ravel(), 0, True)
    np.testing.assert_allclose(out.astype(float).reshape(3, 20), wanted, rtol=4e-3)


@pytest.mark.parametrize("centred", [True, False])
def test_gradients_match_finite_differences(centred):
    rng = np.random.default_rng(3)
    arrays = [rng.standard_normal(shape) for shape in ((700, 37), 37, 37)]
    x, weight, bias = arrays
    grad = rng.standard_normal(x.shape)
    _, means, scales = normalise(x, 1, weight, bias, 1e-5, FLOAT64, centred=centred)
    gradients = normalise_backward(grad, x, 1, means if centred else None, scales, weight)
    for place, gradient in enumerate(gradients):
        step = rng.standard_normal(gradient.shape) * 1e-6
        above, below = (
            reference(*arrays[:place], arrays[place] + move, *arrays[place + 1 :], centred)
            for move in (step, -step)
        )
        assert (gradient * step).sum() == pytest.approx(((above - below) * grad).sum() / 2, 1e-6)


def test_a_weight_of_the_wrong_size_is_refused():
    x, weight = np.ones((2, 4), np.float32), np.ones(3, np.float32)
    with pytest.raises(ValueError, match="weight has the wrong number"):
        normalise(x, 1, weight, weight, 1e-5, FLOAT32, centred=True)


def test_arm_code_is_vectorised():
    assert ".4s" in norm_kernel.assembly("neon", FLOAT32, FLOAT32, FLOAT32, FLOAT32, True)
