"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

import warnings
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import add_method
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite
from opweave.operators.declare.reducing import check_kind
from opweave.operators.fft.primitives import BY_COUNT, BY_ROOT, UNSCALED, resized
from opweave.operators.softmax import widened

_FRAMES = "Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None"
_RESULT = (
    "bool normalized=False, bool? onesided=None, bool? return_complex=None,"
    " bool? align_to_window=None"
)
_LEAST_COVERAGE = 1e-11


def _framing(
    self: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, int, Tensor]:
    """The hop, the window's own length, and the window centred in a frame of `n_fft`."""
    hop = n_fft // 4 if hop_length is None else hop_length
    length = n_fft if win_length is None else win_length
    if hop <= 0 or not 0 < length <= n_fft:
        raise RuntimeError(
            "expected hop_length > 0 and 0 < win_length <= n_fft, not "
            f"hop_length={hop}, win_length={length} and n_fft={n_fft}"
        )
    if window is None:
        window = aten.ones((length,), dtype=self._dtype.to_real(), device=self.device)
    elif window._shape != (length,):
        raise RuntimeError(f"expected a window of size [{length}], not {list(window._shape)}")
    before = (n_fft - length) // 2
    return hop, length, aten.constant_pad_nd(widened(window), (before, n_fft - length - before))


def _check_signal(self: Tensor) -> None:
    check_kind(self._dtype, "fc")
    if self.ndim not in (1, 2):
        raise RuntimeError(f"expected a signal or a batch of them, not size {list(self._shape)}")


@composite(f"stft({_FRAMES}, {_RESULT}) -> Tensor", expose=Expose.NOWHERE, out=False)
def uncentred(
    self: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Any:
    _check_signal(self)
    self = widened(self)
    hop, length, window = _framing(self, n_fft, hop_length, win_length, window)
    is_complex = self._dtype.is_complex or window._dtype.is_complex
    if return_complex is None and not is_complex:
        raise RuntimeError("a real signal needs the argument return_complex: pass True")
    if onesided and is_complex:
        raise RuntimeError("the result can't be onesided if the signal or the window is complex")
    if n_fft > self._shape[-1]:
        raise RuntimeError(f"n_fft={n_fft} is more than the signal's length, {self._shape[-1]}")
    if align_to_window:
        self = aten.constant_pad_nd(self, ((n_fft - length) // 2, (n_fft - length + 1) // 2))
    frames, scaling = self.unfold(-1, n_fft, hop) * window, BY_ROOT if normalized else UNSCALED
    if is_complex:
        spectra = aten._fft_c2c(frames, (self.ndim,), scaling, True)
    else:
        spectra = aten._fft_r2c(frames, (self.ndim,), scaling, onesided is not False)
    spectra = spectra.transpose(-1, -2)
    return aten.view_as_real(spectra) if return_complex is False else spectra


@composite(
    f'stft.center({_FRAMES}, bool center=True, str pad_mode="reflect", {_RESULT}) -> Tensor',
    expose=Expose.NOWHERE,
    out=False,
)
def centred(self: Tensor, n_fft: int, *arguments: Any) -> Any:
    hop_length, win_length, window, center, pad_mode, *rest = arguments
    if center:
        _check_signal(self)
        if rest[-1] is not None:
            raise RuntimeError("align_to_window needs center=False")
        self = aten.pad(self.unsqueeze(0), (n_fft // 2, n_fft // 2), pad_mode).squeeze(0)
    return aten.stft.default(self, n_fft, hop_length, win_length, window, *rest)


@overridable
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    """The spectra of overlapping frames of a signal, of size `(..., frequencies, frames)`."""
    framing = (n_fft, hop_length, win_length, window, center, pad_mode)
    return aten.stft.center(input, *framing, normalized, onesided, return_complex, align_to_window)


add_method("stft", stft)


def _overlap_add(frames: Tensor, hop: int) -> Any:
    *batch, count, size = frames._shape
    return aten.unfold_backward(frames, (*batch, size + hop * (count - 1)), len(batch), size, hop)


@composite(
    f"istft({_FRAMES}, bool center=True, bool normalized=False, bool? onesided=None,"
    " int? length=None, bool return_complex=False) -> Tensor",
    out=False,
)
def istft(
    self: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: int | None,
    return_complex: bool,
) -> Any:
    check_kind(self._dtype, "c")
    if self.ndim not in (2, 3) or self.numel() == 0:
        raise RuntimeError(f"expected size ([batch,] frequencies, frames), not {list(self._shape)}")
    hop, width, window = _framing(self, n_fft, hop_length, win_length, window)
    if hop > width:
        raise RuntimeError(f"hop_length={hop} leaves gaps between windows of {width}")
    if length is not None and length <= 0:
        raise RuntimeError(f"length must be positive, not {length}")
    bins = self._shape[-2]
    onesided = bins != n_fft if onesided is None else onesided
    if bins != (expected := n_fft // 2 + 1 if onesided else n_fft):
        raise RuntimeError(f"expected {expected} frequencies for n_fft={n_fft}, not {bins}")
    if onesided if return_complex else window._dtype.is_complex:
        raise RuntimeError(
            "a complex window needs return_complex=True, and that needs a two-sided spectrum"
        )
    spectra, last = self.transpose(-1, -2), (self.ndim - 1,)
    scaling = BY_ROOT if normalized else BY_COUNT
    if return_complex:
        frames = aten._fft_c2c(spectra, last, scaling, False)
    else:
        frames = aten._fft_c2r(spectra, last, scaling, n_fft)
    start = n_fft // 2 if center else 0
    end = start + length if length is not None else -start if center else None
    signal = _overlap_add(frames * window, hop)[..., start:end]
    coverage = _overlap_add((window * window).expand(self._shape[-1], n_fft), hop)[start:end]
    aten._assert_async(
        ~(coverage.abs() < _LEAST_COVERAGE).any(),
        "the windows, overlapped and added, are zero somewhere, so the signal can't be recovered",
    )
    if length is None:
        return signal / coverage
    if length > signal._shape[-1]:
        warnings.warn(f"the signal is padded with zeros to the length {length}", stacklevel=2)
    return resized(signal / coverage, -1, length)
