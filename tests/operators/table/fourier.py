import numpy as np
import scipy.fft

import opweave as torch
from tests.operators.table import COMPLEX, Entry, T, call, promoted_to_float

REAL = (torch.float32, torch.float64)
ALONG_ONE = [
    call(T(2, 6)),
    call(T(5, 2), 7, 0, "ortho"),
    call(T(2, 7), n=4, norm="forward"),
    call(T(0, 4)),
]
ALONG_TWO = [call(T(2, 3, 4)), call(T(3, 2, 4), (4, 5), (2, 0), "ortho")]
ALONG_ANY = [call(T(3, 2, 4)), call(T(2, 3, 4), s=(2, 3), norm="forward"), call(T(3, 4), dim=(0,))]
ERRORS = [
    (RuntimeError, call(T(3, 3), norm="none")),
    (RuntimeError, call(T(3, 0))),
    (RuntimeError, call(T(3, 3), 0)),
    (IndexError, call(T(), dim=0)),
]


def transform(name, calls):
    def reference(x, *args, dim=None, **kwargs):
        axes = {} if dim is None else {"axes": dim}
        return getattr(scipy.fft, name)(x, *args, **axes, **kwargs)

    def result(dtype):
        spectrum = promoted_to_float(dtype).to_complex()
        return spectrum.to_real() if name.startswith(("hfft", "irfft")) else spectrum

    dtypes = (*REAL, torch.int64, *(() if name.startswith(("rfft", "ihfft")) else COMPLEX))
    return Entry(f"fft.{name}", reference, calls, dtypes, result, ERRORS)


def centred(window, n_fft):
    spare = n_fft - len(window)
    return np.pad(window, (spare // 2, spare - spare // 2))


def stft(x, n_fft, hop, length, window, center=True, normalized=False, onesided=True, **options):
    margin = n_fft // 2 * center + (n_fft - length) // 2 * options.get("align_to_window", False)
    mode = options.get("pad_mode", "reflect" if center else "constant")
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(margin, margin)], mode)
    starts = range(0, x.shape[-1] - n_fft + 1, hop)
    frames = np.stack([x[..., i : i + n_fft] * centred(window, n_fft) for i in starts], -1)
    function = np.fft.rfft if onesided and np.isrealobj(x) else np.fft.fft
    return function(frames, axis=-2, norm="ortho" if normalized else None)


def istft(x, n_fft, hop, width, window, center=True, length=None, return_complex=False):
    frames = (np.fft.ifft if return_complex else np.fft.irfft)(x, n_fft, -2)
    window, total = centred(window, n_fft), n_fft + hop * (x.shape[-1] - 1)
    signal, weight = np.zeros((*x.shape[:-2], total), frames.dtype), np.zeros(total)
    for index in range(x.shape[-1]):
        signal[..., index * hop : index * hop + n_fft] += frames[..., index] * window
        weight[index * hop : index * hop + n_fft] += window**2
    start = n_fft // 2 * center
    return (signal / weight)[..., start : start + length if length else total - start]


def spectrum(*shape):
    return T(*shape, dtype=torch.complex128)


ENTRIES = [
    *[
        transform(name + suffix, calls)
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for suffix, calls in (("", ALONG_ONE), ("2", ALONG_TWO), ("n", ALONG_ANY))
    ],
    *[
        Entry(f"fft.{name}", getattr(np.fft, name), [call(T(3, 4)), call(T(5, 2), (0,))])
        for name in ("fftshift", "ifftshift")
    ],
    *[
        Entry(
            f"fft.{name}",
            getattr(np.fft, name),
            [call(5), call(6, 0.25), call(1)],
            (torch.float32,),
            errors=[(RuntimeError, call(-1)), (RuntimeError, call(3, dtype=torch.int64))],
        )
        for name in ("fftfreq", "rfftfreq")
    ],
    Entry(
        "stft",
        stft,
        [
            call(T(20), 8, 2, 8, T(8), return_complex=True),
            call(T(2, 17), 7, 3, 4, T(4), pad_mode="constant", onesided=False, return_complex=True),
            call(T(2, 17), 8, 3, 5, T(5), False, normalized=True, return_complex=True),
            call(T(12), 8, 2, 4, T(4), False, align_to_window=True, return_complex=True),
        ],
        REAL + COMPLEX,
        lambda dtype: dtype.to_complex(),
        errors=[
            (RuntimeError, call(T(20), 8)),
            (RuntimeError, call(T(2, 2, 20), 8, return_complex=True)),
            (RuntimeError, call(T(20), 8, window=T(5), return_complex=True)),
            (RuntimeError, call(T(20), 8, 0, return_complex=True)),
            (RuntimeError, call(T(6), 8, center=False, return_complex=True)),
            (RuntimeError, call(spectrum(20), 8, onesided=True)),
        ],
    ),
    Entry(
        "istft",
        istft,
        [
            call(spectrum(5, 6), 8, 2, 8, T(8, low=1)),
            call(spectrum(2, 4, 5), 7, 3, 5, T(5, low=1), length=10),
            call(spectrum(2, 6, 4), 6, 2, 6, T(6, low=1), False),
        ],
        (torch.float64,),
        errors=[
            (RuntimeError, call(T(5, 6), 8)),
            (RuntimeError, call(spectrum(6, 6), 8)),
            (RuntimeError, call(spectrum(5, 6), 8, return_complex=True)),
            (RuntimeError, call(spectrum(3, 6), 4, 2, 4, T(values=[0, 1, 1, 1]), False)),
        ],
    ),
    Entry(
        "istft",
        istft,
        [call(T(2, 6, 4), 6, 2, 6, T(6, low=1, dtype=torch.float64), return_complex=True)],
        COMPLEX,
    ),
]
