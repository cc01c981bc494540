import itertools

import numpy as np
import pytest

from opweave.kernels.convolution.prepacked import pack_filters, packed_convolution
from opweave.kernels.convolution.prepacked_winograd import pack_terms, packed_winograd
from opweave.kernels.convolution.window import Axis, as_arguments
from opweave.kernels.matmul.prepacked import panel_vectors
from tests.kernels.convolution.extremes import assert_close_by_pixel, disturbed_images, taps_of


def direct(images, weight, bias, axes, groups=1):
    """For images and results with their channels last, a tap at a time."""
    padded = np.pad(images.astype(np.float64), [(0, 0), *[(a.padding,) * 2 for a in axes], (0, 0)])
    out = np.zeros((len(images), *(axis.outputs for axis in axes), len(weight))) + bias
    for tap in itertools.product(*map(range, weight.shape[2:])):
        window = [
            slice(t * a.dilation, t * a.dilation + (a.outputs - 1) * a.stride + 1, a.stride)
            for t, a in zip(tap, axes, strict=True)
        ]
        parts = np.split(padded[:, *window], groups, -1), np.split(weight[:, :, *tap], groups)
        out += np.concatenate([x @ w.T for x, w in zip(*parts, strict=True)], -1)
    return out


def test_any_window(target):
    rng = np.random.default_rng(0)
    for case in range(90):
        groups, filters = int(rng.choice((1, 1, 3))), int(rng.choice((8, 16, 21, 40)))
        channels, sizes, axes = int(rng.choice((1, 3, 16, 20, 130))), [], []
        for _ in range(1 + case % 3):
            taps, stride, padding, dilation = map(int, rng.integers((1, 1, 0, 1), (5, 4, 3, 3)))
            padding *= case % 2
            sizes.append((taps - 1) * dilation + 1 + int(rng.integers(7)))
            outputs = (sizes[-1] + 2 * padding - (taps - 1) * dilation - 1) // stride + 1
            axes.append(Axis(outputs, taps, stride, padding, dilation))
        shapes = (
            (2, groups * channels, *sizes),
            (groups * filters, channels, *(a.taps for a in axes)),
        )
        images, weight = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
        images, bias = np.moveaxis(images, 1, -1), np.arange(len(weight), dtype=np.float32)
        images = images.copy() if case % 5 else images
        want = direct(images, weight, bias, axes, groups)
        out = np.empty((want.size // len(weight), len(weight)), np.float32)
        volumes, packed = images[:, *[None] * (3 - len(axes))], pack_filters(weight, bias, groups)
        packed_convolution(panel_vectors(filters))(out, volumes, packed, *as_arguments(axes), None)
        assert np.array_equal(out.reshape(want.shape), want), (shapes, axes)


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_is_close_and_trusts_ordinary_tiles(target, side):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((48, 32, 3, 3), np.float32) / np.float32(17)
    bias = rng.standard_normal(48, np.float32)
    packed = pack_terms(weight, side), pack_filters(weight, bias, 1)
    run = packed_winograd(panel_vectors(48), side)
    for batch, height, width, padding in [(1, 1, 1, 1), (2, 7, 10, 0), (3, 61, 58, 2)]:
        images = rng.standard_normal((batch, height, width, 32), np.float32)
        axes = [Axis(size + 2 * padding - 2, 3, 1, padding) for size in (height, width)]
        want = direct(images, weight, bias, axes)
        out = np.empty(want.shape, np.float32)
        assert run(out, images, *packed, bias, padding, padding, None) == 0
        np.testing.assert_allclose(out, want, rtol=0, atol=2e-5)


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("is_masked", [False, True])
def test_winograd_ignores_what_a_result_does_not_depend_on(target, side, is_masked):
    rng, run = np.random.default_rng(0), packed_winograd(panel_vectors(48), side)
    weight, bias = taps_of(rng, 48, 32, is_masked), np.zeros(48, np.float32)
    packed = pack_terms(weight, side), pack_filters(weight, bias, 1)
    for images in disturbed_images(rng, 32):
        images = np.ascontiguousarray(np.moveaxis(images, 1, -1))
        axes = [Axis(size, 3, 1, 1) for size in images.shape[1:3]]
        out = np.empty((*images.shape[:3], 48), np.float32)
        run(out, images, *packed, bias, 1, 1, None)
        with np.errstate(invalid="ignore"):
            assert_close_by_pixel(out, direct(images, weight, bias, axes), -1)
