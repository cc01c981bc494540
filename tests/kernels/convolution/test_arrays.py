import numpy as np
import pytest

from opweave.kernels.convolution import convolve, convolve_transposed, weight_gradient
from opweave.native import host_targets, threads, use_target
from tests.kernels.convolution.extremes import assert_close_by_pixel, disturbed_images, taps_of
from tests.operators.table.convolution import convolution, grouped, tap_slices


def laid_out(array, layout):
    if layout == "channels last":
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
    return np.flip(np.flip(array).copy()) if layout == "reversed" else array


def expected_weight_gradient(grad, x, shape, stride, padding, dilation, groups):
    x = grouped(np.pad(x, [(0, 0), (0, 0), *((each, each) for each in padding)]), 1, groups)
    planes = grouped(grad, 1, groups).reshape(len(x), groups, shape[0] // groups, -1)
    out = grouped(np.zeros(shape), 0, groups)
    for tap, places in tap_slices(shape[2:], grad.shape[2:], np.array(stride), dilation):
        out[tap] = (planes @ x[places].reshape(*x.shape[:3], -1).mT).sum(0)
    return out.reshape(shape)


def check(rng, dtype, image, weight, stride, padding, dilation, groups):
    """Small whole numbers make every sum exact, in any order."""

    def integers(shape):
        values = rng.integers(-3, 4, shape).astype(dtype)
        return laid_out(values, rng.choice(["dense", "channels last", "reversed"]))

    def computed(function, shape, *arrays):
        out = laid_out(np.full(shape, np.nan, dtype), rng.choice(["dense", "channels last"]))
        function(out, *arrays, *sliding, groups)
        return out

    sliding, case = (stride, padding, dilation), str((image, weight, stride, padding, dilation))
    x, w, bias = integers(image), integers(weight), np.arange(weight[0], dtype=dtype)
    result = convolution(x, w, bias, *sliding, False, 0, groups)
    assert np.array_equal(computed(convolve, result.shape, x, w, bias), result), case
    grad = integers(result.shape)
    unread = (np.add(image[2:], np.multiply(2, padding)) - 1) - np.subtract(
        weight[2:], 1
    ) * dilation
    of_input = convolution(grad, w, None, *sliding, True, unread % stride, groups)
    assert np.array_equal(computed(convolve_transposed, image, grad, w, None), of_input), case
    of_weight = expected_weight_gradient(grad, x, weight, *sliding, groups)
    assert np.array_equal(computed(weight_gradient, weight, grad, x), of_weight), case


def check_random_convolutions(dtype, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        rank = rng.integers(1, 4)
        taps, stride, padding, dilation = (
            rng.choice(choices, rank).tolist()
            for choices in ([1, 1, 2, 3], [1, 1, 2, 3], [0, 0, 1, 3], [1, 1, 2])
        )
        least = np.maximum(np.subtract(taps, 1) * dilation + 1 - np.multiply(2, padding), 1)
        sizes = least + rng.integers(0, (0, 300, 20, 5)[rank], rank) * (rng.random(rank) < 0.8)
        groups, channels, filters = [(1, 5, 13), (1, 1, 70), (3, 2, 7), (5, 1, 1), (85, 1, 1)][
            rng.integers(5)
        ]
        image = (int(rng.integers(1, 4)), groups * channels, *sizes.tolist())
        weight = (groups * filters, channels, *taps)
        check(rng, dtype, image, weight, stride, padding, dilation, groups)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_convolutions(dtype):
    check_random_convolutions(np.dtype(dtype), 150)


def test_the_narrowest_target():
    with use_target(host_targets()[-1]):
        check_random_convolutions(np.dtype(np.float32), 40)


@pytest.mark.parametrize(
    ("image", "weight"),
    [
        ((2, 500, 5, 5), (7, 500, 3, 3)),
        ((3, 2, 9, 9), (600, 2, 2, 2)),
        ((1, 2, 2600), (3, 2, 2500)),
    ],
)
def test_problems_of_several_blocks(image, weight):
    ones = [1] * (len(image) - 2)
    for seed in range(3):
        check(np.random.default_rng(seed), np.float32, image, weight, ones, ones, ones, 1)


def test_the_thread_count_changes_no_bit():
    rng, results, before = np.random.default_rng(0), [], threads.get_num_threads()
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(2, 200, 9, 9), (40, 200, 3, 3)])
    try:
        for count in (1, 3):
            threads.set_num_threads(count)
            out, of_weight = np.empty((2, 40, 9, 9), np.float32), np.empty_like(w)
            convolve(out, x, w, None, (1, 1), (1, 1), (1, 1), 1)
            weight_gradient(of_weight, out, x, (1, 1), (1, 1), (1, 1), 1)
            results.append(out.tobytes() + of_weight.tobytes())
    finally:
        threads.set_num_threads(before)
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("image", "filters", "padding"),
    [((1, 32, 14, 14), 32, 1), ((5, 37, 7, 9), 55, 1), ((1, 70, 9, 151), 33, 0)],
)
def test_winograd_is_exact_on_whole_numbers(image, filters, padding):
    weight, ones = (filters, image[1], 3, 3), [1, 1]
    for seed in range(4):
        check(np.random.default_rng(seed), np.float32, image, weight, ones, [padding] * 2, ones, 1)


def test_winograd_rounds_little_and_keeps_infinities():
    rng, sliding = np.random.default_rng(0), ((1, 1), (1, 1), (1, 1))
    x, w = (rng.random(shape, np.float32) for shape in [(1, 64, 16, 16), (32, 64, 3, 3)])
    out = np.empty((1, 32, 16, 16), np.float32)
    for value in (1, np.inf):
        x[0, 3, 5, 5] = value
        convolve(out, x, w, None, *sliding, 1)
        exact = convolution(x.astype(float), w.astype(float), None, *sliding, False, 0, 1)
        np.testing.assert_allclose(out, exact, rtol=3e-6)


@pytest.mark.parametrize("is_masked", [False, True])
def test_winograd_ignores_what_a_result_does_not_depend_on(target, is_masked):
    rng, sliding = np.random.default_rng(0), ((1, 1), (1, 1), (1, 1))
    weight, out = taps_of(rng, 55, 37, is_masked), np.empty((2, 55, 13, 14), np.float32)
    for x in disturbed_images(rng, 37):
        convolve(out, x, weight, None, *sliding, 1)
        with np.errstate(invalid="ignore"):
            exact = convolution(x.astype(float), weight.astype(float), None, *sliding, False, 0, 1)
        assert_close_by_pixel(out, exact, 1)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_an_infinite_depthwise_weight_meets_the_padding(order):
    x, out = (np.ones((1, 8, 8, 8), np.float32).transpose(np.argsort(order)) for _ in range(2))
    weight = np.ones((8, 1, 3, 3), np.float32)
    weight[0, 0, 0, 0] = np.inf
    convolve(out, x, weight, None, (1, 1), (1, 1), (1, 1), 8)
    assert np.isnan([out[0, 0, 0], out[0, 0, :, 0]]).all()
    assert np.isposinf(out[0, 0, 1:, 1:]).all()


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_planes_of_several_blocks(stride):
    rng, image = np.random.default_rng(0), (2, 2, 21, 1100)
    check(rng, np.float32, image, (2, 1, 3, 5), [stride] * 2, [1, 7], [1, 2], 2)
