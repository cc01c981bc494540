"""Fourier transforms: short ones as matrix products, and long ones by `DFT`."""

from __future__ import annotations

from math import pi, prod
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.geometry import Shape, wrap_dims
from opweave.core.symbolic import sym_sqrt
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering
from opweave.onnx.values import Complex, Value

# Up to here a product is faster than a runtime's `DFT`, and more exact.
_LONGEST_PRODUCT = 512


def _waves(graph: Builder, size: int, count: int, sign: int, dtype: dtypes.dtype) -> list[Any]:
    """The real and imaginary parts of the transform's matrix."""
    if isinstance(size, int) and size <= _LONGEST_PRODUCT:
        angles = np.outer(np.arange(size), np.arange(count)) % size * (sign * 2 * pi / size)
        return [graph.constant(wave(angles), dtype) for wave in (np.cos, np.sin)]
    turns = graph.op(
        "Mod",
        graph.unsqueeze(graph.arange(size), 1) * graph.arange(count),
        graph.tensor(size, dtypes.int64),
    )
    angles = turns.to(dtypes.float64) * (sign * 2 * pi) / size
    return [wave(angles).to(dtype) for wave in (math.cos, math.sin)]


def _along(graph: Builder, x: Any, shape: Shape, dim: int, count: int, forward: bool) -> Complex:
    """The first `count` frequencies along one dimension, unscaled."""
    size, last = shape[dim], len(shape) - 1
    order = [{dim: last, last: dim}.get(each, each) for each in range(len(shape))]
    parts = [
        graph.transpose(each, order)
        for each in ((x.real, x.imag) if isinstance(x, Complex) else (x,))
    ]
    if graph.opset < 17 or (isinstance(size, int) and size <= _LONGEST_PRODUCT):
        waves = _waves(graph, size, count, -1 if forward else 1, parts[0].dtype)
        products = [[graph.op("MatMul", part, wave) for wave in waves] for part in parts]
        real, imag = products[0]
        if len(parts) == 2:
            real, imag = real - products[1][1], imag + products[1][0]
    else:
        # The inverse is the conjugate of the transform of the conjugate.
        parts[1:] = [each if forward else -each for each in parts[1:]]
        signal = graph.concat(
            [graph.reshape(each, (prod(shape) // size, size, 1)) for each in parts], 2
        )
        if not isinstance(size, int) or size.bit_count() > 1:
            signal = signal.to(dtypes.float64)  # runtimes lose digits to a chirp at such sizes
        spectrum = graph.unpacked(graph.slice(graph.op("DFT", signal), 1, 0, count))
        sizes = [*(shape[each] for each in order[:-1]), count]
        real, imag = graph.reshape(spectrum.real, sizes), graph.reshape(spectrum.imag, sizes)
        real, imag = parts[0].like(real), parts[0].like(imag if forward else -imag)
    return Complex(graph.transpose(real, order), graph.transpose(imag, order))


def _transform(graph: Builder, x: Any, shape: Shape, dims: Shape, forward: bool) -> Any:
    for dim in dims:
        x = _along(graph, x, shape, dim, shape[dim], forward)
    return x


def _scaled(x: Complex, shape: Shape, dims: Shape, normalization: int) -> Complex:
    count = prod(shape[dim] for dim in dims)
    divisor = sym_sqrt(count) if normalization == 1 else count
    return Complex(x.real / divisor, x.imag / divisor) if normalization else x


@lowering("_fft_c2c", complex="whole")
def _(graph: Builder, x: Complex, dims: Shape, normalization: int, forward: bool) -> Any:
    dims = wrap_dims(dims, len(x.shape))
    return _scaled(_transform(graph, x, x.shape, dims, forward), x.shape, dims, normalization)


@lowering("_fft_r2c")
def _(graph: Builder, x: Value, dims: Shape, normalization: int, _: bool) -> Any:
    dims, shape = wrap_dims(dims, x.ndim), graph.result._shape
    spectrum = _along(graph, x, x.shape, dims[-1], shape[dims[-1]], True)
    return _scaled(
        _transform(graph, spectrum, shape, dims[:-1], True), x.shape, dims, normalization
    )


@lowering("_fft_c2r", complex="whole")
def _(graph: Builder, x: Complex, dims: Shape, normalization: int, size: int) -> Any:
    dims, shape = wrap_dims(dims, len(x.shape)), graph.result._shape
    x, dim, steps = _transform(graph, x, x.shape, dims[:-1], False), dims[-1], graph.arange(size)
    # The upper half of the spectrum mirrors the lower.
    is_upper = steps * 2 > size
    places = math.where(is_upper, steps.like(size) - steps, steps)
    across = range(1, len(shape) - dim)
    signs = graph.unsqueeze(math.where(is_upper, x.real.like(-1), 1), *across)
    # What is its own mirror is real, whatever its imaginary part holds.
    is_real = graph.unsqueeze((steps == 0) | (steps * 2 == size), *across)
    imag = math.where(is_real, 0, graph.gather(x.imag, places, dim) * signs)
    whole = Complex(graph.gather(x.real, places, dim), imag)
    return _scaled(_along(graph, whole, shape, dim, size, False), shape, dims, normalization).real
