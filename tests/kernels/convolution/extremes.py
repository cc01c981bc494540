"""Images with values that a 3x3 convolution must keep to the results that depend on them."""

import itertools

import numpy as np

FILLS = 0.0, 1e4, -1e9, 1e30, np.inf, np.nan
REGIONS = np.s_[0, :, :, :5], np.s_[1, 3, 2:9, 6:], np.s_[1, 5, 3, 7], np.s_[0, :, -1, -1]


def disturbed_images(rng, channels):
    for fill, region in itertools.product(FILLS, REGIONS):
        images = rng.standard_normal((2, channels, 13, 14), np.float32)
        images[region] = fill
        yield images


def taps_of(rng, filters, channels, is_masked):
    """Masked ones see only the pixels before their own, as in PixelCNN."""
    weight = rng.standard_normal((filters, channels, 3, 3), np.float32) / np.float32(17)
    weight.reshape(-1, 9)[:, 4 if is_masked else 9 :] = 0
    return weight


def assert_close_by_pixel(found, exact, channel_axis):
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~is_finite], exact[~is_finite])
    found, exact = (np.where(is_finite, each, 0) for each in (found, exact))
    assert (abs(found - exact) <= 3e-5 * abs(exact).max(channel_axis, keepdims=True)).all()
