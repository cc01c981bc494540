import math

import numpy as np
import pytest

import opweave
from opweave.nn import functional as F

vision = opweave.ops.torchvision
SHAPE = (2, 4, 6, 7)
ROIS = opweave.tensor([[1, 1.2, 0.4, 9.1, 7.7], [0, -3, 2, 6, 30], [1, 40, 40, 50, 50]]).double()


def randn(*shape):
    return opweave.from_numpy(np.random.default_rng(shape).standard_normal(shape))


def assert_gradient(function, x, claimed, weights):
    direction = randn(*x.shape, 1)[..., 0] * 1e-6
    change = ((function(x + direction) - function(x - direction)) * weights).sum() / 2
    np.testing.assert_allclose((claimed * direction).sum(), change, rtol=1e-5)


@pytest.mark.parametrize("threshold", [0, 0.2, 0.6])
def test_nms_keeps_what_no_better_kept_box_overlaps(threshold):
    corners, scores = randn(60, 2), randn(60).round(decimals=1)
    boxes, kept = opweave.cat([corners, corners + 1], 1), []
    for index in sorted(range(60), key=lambda each: -scores[each].item()):
        shared = (1 - (corners[kept] - corners[index]).abs()).clamp(min=0).prod(1)
        kept += [] if (shared / (2 - shared) > threshold).any() else [index]
    assert vision.nms(boxes, scores, threshold).tolist() == kept
    assert vision.nms(boxes[:0], scores[:0], threshold).shape == (0,)


def test_roi_align_is_resampling():
    x, whole = randn(*SHAPE), opweave.tensor([[1.0, 0, 0, 14, 12]]).double()
    expected = F.avg_pool2d(F.interpolate(x[1:], (8, 10), mode="bilinear"), 2)
    np.testing.assert_allclose(vision.roi_align(x, whole, 0.5, 4, 5, 2, True), expected)
    by_channel = vision.roi_align(x, ROIS, 0.5, 2, 2, 0, True).flatten(2).diagonal(0, 1, 2)
    np.testing.assert_allclose(vision.ps_roi_align(x, ROIS, 0.5, 2, 2, 0)[0].flatten(1), by_channel)


def test_whole_pixels_pool_adaptively():
    x, roi = randn(*SHAPE), opweave.tensor([[1.0, 1, 0, 6, 5]]).double()
    largest = F.adaptive_max_pool2d(x[1:, :, :, 1:], 2)
    np.testing.assert_allclose(vision.roi_pool(x, roi, 1, 2, 2)[0], largest)
    means = F.adaptive_avg_pool2d(x[1, :, :5, 1:6], 2).flatten(1).diagonal()
    np.testing.assert_allclose(vision.ps_roi_pool(x, roi, 1, 2, 2)[0].flatten(), means)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("roi_align", (), (0, False)),
        ("roi_pool", (), ()),
        ("ps_roi_align", (2,), ()),
        ("ps_roi_pool", (), ()),
    ],
)
def test_region_gradients(name, before, after):
    def pool(x):
        out = getattr(vision, name)(x, ROIS, 0.5, 2, 2, *before, *after)
        return out if isinstance(out, tuple) else (out,)

    out, *saved = pool(x := randn(*SHAPE))
    backward, weights = getattr(vision, f"_{name}_backward"), randn(*out.shape)
    claimed = backward(weights, ROIS, *saved, 0.5, 2, 2, *before, *SHAPE, *after)
    assert_gradient(lambda x: pool(x)[0], x, claimed, weights)


@pytest.mark.parametrize(
    "roi", [[2, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [0, 0, 0, math.nan, 1], [0, 0, 0, 1e30, 1]]
)
def test_bad_regions_are_refused(roi):
    with pytest.raises(RuntimeError, match="roi"):
        vision.roi_align(randn(*SHAPE), opweave.tensor([roi]).double(), 1, 2, 2, 0, False)


def test_deformable_convolution():
    options = 2, 1, 1, 0, 1, 2, 2, 2, True
    given = [randn(*SHAPE), randn(6, 2, 3, 2), randn(2, 24, 3, 5), randn(2, 12, 3, 5), randn(6)]
    x, weight, offset, mask, bias = given
    (rightwards := opweave.zeros_like(offset))[:, 1::2] = 1
    moved = vision.deform_conv2d(x, weight, rightwards, opweave.ones_like(mask), bias, *options)
    np.testing.assert_allclose(
        moved, F.conv2d(F.pad(x, (-1, 1)), weight, bias, (2, 1), (1, 0), (1, 2), 2)
    )
    weights = randn(*moved.shape)
    for index, claimed in enumerate(vision._deform_conv2d_backward(weights, *given, *options)):

        def convolve(value, index=index):
            return vision.deform_conv2d(*given[:index], value, *given[index + 1 :], *options)

        assert_gradient(convolve, given[index], claimed, weights)


def test_images(tmp_path):
    pytest.importorskip("PIL")
    codecs, image = opweave.ops.image, (randn(3, 5, 4).abs() * 50).byte()
    codecs.write_file(str(tmp_path / "a"), codecs.encode_png(image, 6))
    data = codecs.read_file(str(tmp_path / "a"))
    assert codecs.decode_image(data, 0).equal(image)
    assert codecs.decode_jpeg(codecs.encode_jpeg(image, 90), 1).shape == (1, 5, 4)
    for damaged in data[:60], data[1:]:
        with pytest.raises(RuntimeError, match="image"):
            codecs.decode_image(damaged, 0)
