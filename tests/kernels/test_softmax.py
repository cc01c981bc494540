import ml_dtypes
import numpy as np
import pytest

from opweave.kernels.softmax import softmax, softmax_backward, softmax_kernel

SHAPES = [(1, 1), (3, 7), (2, 133, 19), (300, 150), (4, 0), (0, 4)]


def log_softmax(x, axis):
    shifted = x.astype(float) - x.astype(float).max(axis, keepdims=True, initial=-1e300)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True) + 1e-300)


def cases(dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for axis in range(len(shape)):
            yield (rng.standard_normal(shape[::-1]).T * 4).astype(dtype), axis


def test_softmax_on_every_axis(target):
    for x, axis in cases(np.float32):
        np.testing.assert_allclose(softmax(x, axis), np.exp(log_softmax(x, axis)), rtol=5e-6)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14), (ml_dtypes.bfloat16, 4e-3)]
)
def test_both_forms_in_each_dtype(dtype, tolerance):
    for x, axis in cases(dtype):
        wanted = log_softmax(x, axis)
        np.testing.assert_allclose(
            softmax(x, axis, "log").astype(float), wanted, tolerance, tolerance
        )
        np.testing.assert_allclose(softmax(x, axis).astype(float), np.exp(wanted), atol=tolerance)


@pytest.mark.parametrize("axis", [0, 1])
def test_infinities_and_nan(axis):
    inf, nan = np.inf, np.nan
    x = np.array([[-inf, -inf], [0, -inf], [inf, 0], [nan, 0], [nan, -inf]], np.float32)

    def along_axis(form):
        return softmax(x, 1, form) if axis else softmax(x.T, 0, form).T

    np.testing.assert_equal(along_axis("plain"), [[nan] * 2, [1, 0], *[[nan] * 2] * 3])
    np.testing.assert_equal(along_axis("safe"), [[0, 0], [1, 0], *[[nan] * 2] * 3])
    np.testing.assert_equal(along_axis("log"), [[nan] * 2, [0, -inf], *[[nan] * 2] * 3])


def test_gradients():
    for x, axis in cases(np.float32):
        grad, logs = np.cos(x), log_softmax(x, axis)
        shares = np.exp(logs)
        np.testing.assert_allclose(
            softmax_backward(grad, shares.astype(x.dtype), axis, log=False),
            shares * (grad - (grad * shares).sum(axis, keepdims=True)),
            atol=1e-6,
        )
        np.testing.assert_allclose(
            softmax_backward(grad, logs.astype(x.dtype), axis, log=True),
            grad - shares * grad.sum(axis, keepdims=True),
            atol=2e-5,
        )


def test_arm_code_is_vectorised():
    assert ".4s" in softmax_kernel.assembly("neon", np.dtype(np.float32), "plain", True)
