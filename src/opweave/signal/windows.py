"""Windows of `M` samples: symmetric for filter design or, with `sym=False`, periodic."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypedDict, Unpack

from opweave.core import devices, dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.operators import windows as profiles

__all__ = [
    "bartlett",
    "blackman",
    "cosine",
    "exponential",
    "gaussian",
    "general_cosine",
    "general_hamming",
    "hamming",
    "hann",
    "kaiser",
    "nuttall",
]


class _Options(TypedDict, total=False):
    dtype: dtypes.dtype | None
    layout: devices.layout
    device: devices.device | str | None
    requires_grad: bool


def _window(
    profile: profiles.Profile,
    length: int,
    sym: bool,
    dtype: dtypes.dtype | None = None,
    layout: devices.layout = devices.strided,
    device: devices.device | str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    dtype = dtype or dtypes.get_default_dtype()
    if length < 0:
        raise ValueError(f"a window's length must be 0 or more, not M={length}")
    if dtype not in (dtypes.float32, dtypes.float64) or layout is not devices.strided:
        raise ValueError(f"a window is strided float32 or float64, not {layout} {dtype}")
    place = None if device is None else devices.device(device)
    window = profiles.sampled(profile, length, not sym, dtype, layout, place, None)
    return window.requires_grad_(requires_grad)


def _half_span(length: int, sym: bool) -> float:
    """How many samples lie between the middle of a window and its start."""
    return (length - 1 if sym else length) / 2


def bartlett(M: int, *, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """A triangle that is 0 at both ends."""
    return _window(profiles.triangle, M, sym, **options)


def cosine(M: int, *, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """Half a period of a sine, with its zeros half a sample beyond the ends."""
    half = _half_span(M, sym)
    return _window(lambda x: aten.cos(x * (math.pi * half / (2 * half + 1))), M, sym, **options)


def exponential(
    M: int,
    *,
    center: float | None = None,
    tau: float = 1.0,
    sym: bool = True,
    **options: Unpack[_Options],
) -> Tensor:
    """A decay by a factor of e for each `tau` samples from `center`, by default the middle."""
    if tau <= 0:
        raise ValueError(f"tau must be positive, not {tau}")
    if sym and center is not None:
        raise ValueError(f"a symmetric window can't have center={center}")
    half = _half_span(M, sym)
    shift = 0 if center is None else half - center
    window = _window(lambda x: aten.exp(-(x * half + shift).abs() / tau), M, sym, **options)
    return window * math.exp(-abs(center) / tau) if M == 1 and center else window


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """A bell curve with a standard deviation of `std` samples."""
    if std <= 0:
        raise ValueError(f"std must be positive, not {std}")
    scale = _half_span(M, sym) / std
    return _window(lambda x: aten.exp((x * scale).square() / -2), M, sym, **options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """A Bessel window. A larger `beta` lowers the side lobes and widens the main one."""
    if beta < 0:
        raise ValueError(f"beta must be 0 or more, not {beta}")
    return _window(lambda x: profiles.kaiser(x, beta), M, sym, **options)


def general_cosine(
    M: int, *, a: Iterable[float], sym: bool = True, **options: Unpack[_Options]
) -> Tensor:
    """A sum of cosines that peak in the middle; the one with `k` periods has the weight `a[k]`."""
    if not (weights := list(a)):
        raise ValueError("a must have at least one coefficient")
    return _window(lambda x: profiles.cosine_sum(x, weights), M, sym, **options)


def general_hamming(
    M: int, *, alpha: float = 0.54, sym: bool = True, **options: Unpack[_Options]
) -> Tensor:
    """A cosine raised by `alpha`, with a peak of 1."""
    return general_cosine(M, a=(alpha, 1 - alpha), sym=sym, **options)


def hamming(M: int, *, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """A raised cosine that is 0.08 at both ends."""
    return general_hamming(M, sym=sym, **options)


def hann(M: int, *, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """A raised cosine that is 0 at both ends."""
    return general_hamming(M, alpha=0.5, sym=sym, **options)


def blackman(M: int, *, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """Blackman's sum of three cosines."""
    return general_cosine(M, a=profiles.BLACKMAN, sym=sym, **options)


def nuttall(M: int, *, sym: bool = True, **options: Unpack[_Options]) -> Tensor:
    """Nuttall's sum of four cosines, with the lowest side lobes."""
    return general_cosine(M, a=(0.3635819, 0.4891775, 0.1365995, 0.0106411), sym=sym, **options)
