"""Random arrays made from a generator's bits.

How many bits each value takes, and in which order, is part of the interface: it is what makes a
seed give the numbers that it gives in PyTorch.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core.dispatch.tags import Tag
from opweave.core.generator import Generator, default_generator, drawing
from opweave.core.storage import Array
from opweave.kernels.random import shuffle

Source = Generator | None
GENERATOR = "Generator? generator=None"
SEEDED = (Tag.nondeterministic_seeded,)
_BLOCK = 16  # normal values are made this many at a time
_CHUNK = 1 << 15  # elements whose temporaries stay in cache
_LONG = 1024  # shorter permutations are not worth loading a kernel for
# The signed integer, the mask of the bits that a float can hold, and the value of the lowest.
# NumPy takes arrays sooner than Python numbers.
_GRIDS: dict[bool, tuple[Any, Array, Array]] = {
    False: (np.int32, np.array((1 << 24) - 1, np.int32), np.array(2.0**-24, np.float32)),
    True: (np.int64, np.array((1 << 53) - 1, np.int64), np.array(2.0**-53, np.float64)),
}


def bits(source: Source, count: int, *, wide: bool) -> Array:
    return (source or default_generator)._bits(count, wide=wide)


def numpy_sampler(source: Source) -> Any:
    """For distributions that need rejection loops. Their values differ from PyTorch's."""
    return np.random.default_rng(bits(source, 4, wide=False))


def fractions(source: Source, count: int, *, wide: bool = True) -> Array:
    """Uniform values in [0, 1): float64 if `wide`, else float32."""
    signed, mask, step = _GRIDS[wide]
    words: Array = bits(source, count, wide=wide).view(signed)
    words &= mask
    values = words.astype(step.dtype)
    values *= step
    return values


def integers(source: Source, count: int, low: int, span: int) -> Array:
    """Integers from `low` up to `low + span`, wrapped around into int64."""
    words = bits(source, count, wide=span >= 1 << 28)
    if span < 1 << 64:
        words -= words // span * span  # NumPy has vector code for this division, but not for `%`
    values = words.astype(np.uint64, copy=False)
    if low:
        values += np.uint64(low % (1 << 64))
    return values.view(np.int64)


def normals(source: Source, count: int) -> Array:
    """Standard normal values, made in pairs. The generator keeps an unused one for later."""
    generator = source or default_generator
    with drawing:
        kept = [] if generator._spare_normal is None else [generator._spare_normal]
        drawn = fractions(generator, (count - len(kept) + 1) // 2 * 2)
        points = np.sqrt(-2 * np.log1p(-drawn[1::2])) * np.exp(2j * np.pi * drawn[::2])
        values = np.concatenate([kept, points.view(np.float64)])
        generator._spare_normal = float(values[-1]) if values.size > count else None
    return values[:count]


def _few_normals(source: Source, count: int) -> list[float]:
    """`normals` for so few values that NumPy's calls would cost more than the arithmetic."""
    generator = source or default_generator
    with drawing:
        values = [] if generator._spare_normal is None else [generator._spare_normal]
        drawn = iter(fractions(generator, (count - len(values) + 1) // 2 * 2).tolist())
        for turn in drawn:
            point = cmath.rect(math.sqrt(-2 * math.log1p(-next(drawn))), math.tau * turn)
            values += point.real, point.imag
        generator._spare_normal = values.pop() if len(values) > count else None
    return values


def gamma(source: Source, shape: float) -> float:
    """One value of the gamma distribution with a positive shape (Marsaglia and Tsang, 2000)."""

    def above_zero() -> float:
        return 1 - float(fractions(source, 1)[0])

    if shape < 1:
        return above_zero() ** (1 / shape) * gamma(source, shape + 1)
    centre = shape - float(np.float32(1 / 3))  # With this third, the last digits agree too.
    while True:
        [normal] = _few_normals(source, 1)
        if (cube := (1 + normal / math.sqrt(9 * centre)) ** 3) > 0:
            bound = normal**2 / 2 + centre * (1 - cube + math.log(cube))
            if math.log(above_zero()) < bound:
                return centre * cube


def _block_normals(source: Source, count: int, wide: bool) -> Array:
    """In each block, the first half of the fractions give radii and the second half angles."""
    values = fractions(source, count, wide=wide)
    # Halves move as single elements, since NumPy is slow on rows as short as these.
    halves = values.view(f"V{values.itemsize * _BLOCK // 2}").reshape(-1, 2).T
    sorted_halves = halves.copy()
    parts = sorted_halves.view(values.dtype)
    radius, angle = np.sqrt(-2 * np.log(1 - parts[0])), math.tau * parts[1]
    np.cos(angle, out=parts[0])
    np.sin(angle, out=parts[1])
    parts *= radius
    halves[...] = sorted_halves
    return values


def in_memory_order(array: Array, like: Array) -> Array:
    """`array` with its dimensions in the order that those of `like` have in memory."""
    return array.transpose(sorted(range(like.ndim), key=like.strides.__getitem__, reverse=True))


def fill(array: Array, draw: Callable[[int], Any]) -> None:
    """Write `draw(count)` over an array's elements, in the order that they have in memory."""
    ordered = array if array.flags.c_contiguous else in_memory_order(array, array)
    if ordered.size <= _CHUNK or not ordered.flags.c_contiguous:
        ordered[...] = draw(ordered.size).reshape(ordered.shape)
        return
    flat = ordered.reshape(-1)
    with drawing:
        for start in range(0, flat.size, _CHUNK):
            part = flat[start : start + _CHUNK]
            part[...] = draw(part.size)


def real_parts(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def fill_normal(array: Array, mean: float, std: float, source: Source) -> None:
    if array.dtype.kind == "c":
        array, std = real_parts(array), std * 0.5**0.5
    if array.size < _BLOCK and array.flags.c_contiguous:
        array.ravel()[:] = [each * std + mean for each in _few_normals(source, array.size)]
        return
    if not array.flags.c_contiguous:
        fill(array, lambda count: normals(source, count) * std + mean)
        return

    def draw(count: int) -> Array:
        values = _block_normals(source, count, wide)
        return values if (mean, std) == (0, 1) else values * std + mean

    flat, wide, ragged = array.reshape(-1), array.itemsize == 8, array.size % _BLOCK
    with drawing:
        fill(flat[: flat.size - ragged], draw)
        if ragged:
            if array.itemsize >= 4:
                bits(source, ragged, wide=wide)  # PyTorch draws these, then overwrites them
            flat[-_BLOCK:] = draw(_BLOCK)


def permutation(source: Source, count: int) -> Array:
    """The result of swapping each position in turn with a random one at or after it."""
    # The bias of 32 bits would show in very long permutations.
    words = bits(source, max(count - 1, 0), wide=count >= (1 << 32) // 20)
    if count >= _LONG:
        shuffled = np.arange(count, dtype=np.int64)
        shuffle(words.dtype)(shuffled, words)
        return shuffled
    items = list(range(count))
    for index, word in enumerate(words.tolist()):
        other = index + word % (count - index)
        items[index], items[other] = items[other], items[index]
    return np.array(items, np.int64)
