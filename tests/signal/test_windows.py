from functools import partial

import numpy as np
import pytest

import opweave as torch
from opweave.signal import windows


def from_middle(length):
    return np.arange(length) - (length - 1) / 2


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8])
@pytest.mark.parametrize(
    ("window", "reference"),
    [
        (windows.bartlett, np.bartlett),
        (windows.blackman, np.blackman),
        (windows.hamming, np.hamming),
        (windows.hann, np.hanning),
        (partial(windows.general_hamming, alpha=0.5), np.hanning),
        (partial(windows.general_cosine, a=[0.42, 0.5, 0.08]), np.blackman),
        (partial(windows.kaiser, beta=4), lambda n: np.kaiser(n, 4)),
        (windows.cosine, lambda n: np.sin(np.pi * (np.arange(n) + 0.5) / max(n, 1))),
        (partial(windows.exponential, tau=2), lambda n: np.exp(-abs(from_middle(n)) / 2)),
        (partial(windows.gaussian, std=2), lambda n: np.exp(-(from_middle(n) ** 2) / 8)),
    ],
)
def test_symmetric_and_periodic_windows(window, reference, length):
    np.testing.assert_allclose(window(length).numpy(), reference(length), atol=1e-6)
    periodic = window(length, sym=False, dtype=torch.float64).numpy()
    np.testing.assert_allclose(periodic, reference(length + (length > 1))[:length], atol=1e-12)


@pytest.mark.parametrize("length", [1, 4])
def test_exponential_decays_from_its_center(length):
    found = windows.exponential(length, center=1, sym=False).numpy()
    np.testing.assert_allclose(found, np.exp(-abs(np.arange(length) - 1)), 1e-6)


def test_options():
    assert windows.nuttall(3).tolist() == pytest.approx([0.0003628, 1, 0.0003628], abs=1e-7)
    assert windows.hann(3, device="meta").is_meta
    assert windows.hann(3, requires_grad=True).requires_grad


@pytest.mark.parametrize(
    "bad",
    [
        partial(windows.hann, -1),
        partial(windows.hann, 3, dtype=torch.float16),
        partial(windows.gaussian, 3, std=0),
        partial(windows.kaiser, 3, beta=-1),
        partial(windows.exponential, 3, tau=0),
        partial(windows.exponential, 3, center=1),
        partial(windows.general_cosine, 3, a=[]),
    ],
)
def test_bad_arguments_raise(bad):
    with pytest.raises(ValueError):
        bad()
