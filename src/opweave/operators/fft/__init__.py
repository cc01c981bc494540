"""Discrete Fourier transforms."""

from opweave.operators.fft import primitives, short_time, transforms  # noqa: F401
