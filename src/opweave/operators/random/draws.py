"""Random arrays made from a generator's bits.

How many bits each value takes, and in which order, is part of the interface: it is what makes a
seed give the numbers that it gives in PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core.dispatch.tags import Tag
from opweave.core.generator import Generator, default_generator, drawing
from opweave.core.storage import Array

Source = Generator | None
GENERATOR = "Generator? generator=None"
SEEDED = (Tag.nondeterministic_seeded,)
_BLOCK = 16  # normal values are made this many at a time
_CHUNK = 1 << 15  # elements whose temporaries stay in cache


def bits(source: Source, count: int, *, wide: bool) -> Array:
    return (source or default_generator)._bits(count, wide=wide)


def numpy_sampler(source: Source) -> Any:
    """For distributions that need rejection loops. Their values differ from PyTorch's."""
    return np.random.default_rng(bits(source, 4, wide=False))


def fractions(source: Source, count: int, *, wide: bool = True) -> Array:
    """Uniform values in [0, 1): float64 if `wide`, else float32."""
    digits, signed, real = (53, np.int64, np.float64) if wide else (24, np.int32, np.float32)
    words: Array = bits(source, count, wide=wide).view(signed)
    words &= (1 << digits) - 1
    return np.multiply(words, 2.0**-digits, dtype=real)


def integers(source: Source, count: int, low: int, span: int) -> Array:
    """Integers from `low` up to `low + span`, wrapped around into int64."""
    words = bits(source, count, wide=span >= 1 << 28)
    if span < 1 << 64:
        words %= span
    return (words + np.uint64(low % (1 << 64))).view(np.int64)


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


def _block_normals(source: Source, count: int, wide: bool) -> Array:
    halves = fractions(source, count, wide=wide).reshape(-1, 2, _BLOCK // 2)
    radius, angle = np.sqrt(-2 * np.log(1 - halves[:, 0])), 2 * np.pi * halves[:, 1]
    np.multiply(radius, np.cos(angle), out=halves[:, 0])
    np.multiply(radius, np.sin(angle), out=halves[:, 1])
    return halves.ravel()


def in_memory_order(array: Array, like: Array) -> Array:
    """`array` with its dimensions in the order that those of `like` have in memory."""
    return array.transpose(sorted(range(like.ndim), key=like.strides.__getitem__, reverse=True))


def fill(array: Array, draw: Callable[[int], Any]) -> None:
    """Write `draw(count)` over an array's elements, in the order that they have in memory."""
    ordered = array if array.flags.c_contiguous else in_memory_order(array, array)
    if not ordered.flags.c_contiguous:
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
    if array.size < _BLOCK or not array.flags.c_contiguous:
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
    """The result of swapping each position in turn with a random one at or after it.

    Step `i` takes the value that the last earlier step with the same target left there, which is
    what that step found at its own position, and so on back. Pointer jumping follows all those
    chains at once.
    """
    steps = np.arange(count)
    if count < 2:
        return steps
    # The bias of 32 bits would show in very long permutations.
    words = bits(source, count - 1, wide=count >= (1 << 32) // 20)
    targets = steps.copy()
    targets[:-1] += (words % np.arange(count, 1, -1, dtype=words.dtype)).astype(np.int64)
    if count < 1 << 31:  # sorting packed pairs is many times faster than a stable argsort
        order = np.sort(targets << 32 | steps) & 0xFFFFFFFF
    else:
        order = np.argsort(targets, kind="stable")
    ranked = targets[order]
    repeated = ranked[1:] == ranked[:-1]
    last = order[np.append(~repeated, True)]
    found = steps.copy()
    found[targets[last]] = last
    while not np.array_equal(further := found[found], found):
        found = further
    targets[order[1:][repeated]] = found[order[:-1][repeated]]
    return targets
