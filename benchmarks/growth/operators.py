"""The operator table's calls, stretched along each of their sizes in turn, and along all."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from math import prod
from typing import Any

import numpy as np

import opweave as torch
from benchmarks.growth.costs import FACTOR, Cost, Job, dwarfing, outgrowing
from tests.operators.harness import Sample, leaves
from tests.operators.table import Entry, T, call, cases

# Each stretch climbs through these numbers of elements, or pieces, until it is flagged or slow.
_ELEMENTS = [20 * FACTOR**power for power in range(5)]
_PIECES = [200 * FACTOR**power for power in range(2)]
_SLOW_SECONDS, _LARGE_BYTES = 0.05, 256 << 20
_TENSOR_BYTES = 512  # besides its elements
# An operator that refuses a stretched call raises one of these.
_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError)

_REPEATED = "its job is all that the indices select, however often they repeat"
_ARITHMETIC = "its arithmetic grows faster than its data"
_CONSTANT = "a constant multiple of the data"
# Why these cost what they do. They are shown, but are no failure.
EXPLAINED = {
    "contractions-bilinear": "it works in parts of a fixed size, which is larger than these",
    "contractions-einsum": "it holds each pairwise product",
    "convolution-conv2d": _ARITHMETIC,
    "fourier-fft.irfft": "a length with large prime factors takes a slower algorithm",
    "fourier-stft": "its job is all frames, which overlap",
    "indexing-index_fill": _REPEATED,
    "indexing-index_put": _REPEATED,
    "linear_algebra-linalg.matrix_exp": _CONSTANT,
    "linear_algebra-linalg.svd": _ARITHMETIC,
    "linear_algebra-matrix_exp": _CONSTANT,
    "recurrent-gru": _CONSTANT,
    "resampling-nn.functional.grid_sample": _CONSTANT,
    "spellings-ops.aten.linalg_ldl_solve": "the time is LAPACK's",
    "statistics-mode": _CONSTANT,
}

_Stretch = Callable[[int], call]


def _mapped(given: call, change: Callable[[Any], Any]) -> call:
    def visit(value: Any) -> Any:
        value = change(value)
        return type(value)(map(visit, value)) if type(value) in (list, tuple) else value

    return call(*map(visit, given.args), **{k: visit(v) for k, v in given.kwargs.items()})


def _slots(given: call) -> list[T]:
    return [each for each in leaves([given.args, [*given.kwargs.values()]]) if isinstance(each, T)]


def _stretched(given: call, sizes: set[int], numbers_too: bool, elements: int) -> call:
    """Axes of the chosen sizes are multiplied, until the largest tensor has about `elements`."""
    factor = min(
        (elements / prod(slot.shape)) ** (1 / count)
        for slot in _slots(given)
        if (count := sum(size in sizes for size in slot.shape))
    )
    factor = max(1, round(factor))

    def change(value: Any) -> Any:
        if isinstance(value, T):
            times, value = [factor if size in sizes else 1 for size in value.shape], copy(value)
            value.shape = tuple(map(int, np.multiply(value.shape, times)))
            value.values = None if value.values is None else np.tile(value.values, times)
        elif numbers_too and type(value) is int and value in sizes:
            return value * factor
        return value

    return _mapped(given, change)


def _is_pieces(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(isinstance(x, T) for x in value)


def _repeated(given: call, pieces: int) -> call:
    return _mapped(given, lambda x: x * (pieces // len(x)) if _is_pieces(x) else x)


def _nbytes(values: Any) -> int:
    tensors = [each for each in leaves(values) if isinstance(each, torch.Tensor)]
    return sum(_TENSOR_BYTES + each.numel() * each.element_size() for each in tensors)


def _job(entry: Entry, given: call, dtype: torch.dtype, power: float | None) -> Job:
    """Forward and backward. Its time may grow as its size to the `power`."""
    sample = Sample(entry, given, dtype)
    operands = sample.tensors()
    for operand, slot in zip(operands, sample.slots, strict=True):
        operand.requires_grad_(bool(entry.orders) and slot.grad and operand.dtype.kind in "fc")
    trained = [each for each in operands if each.requires_grad]

    def run() -> list[Any]:
        results = leaves(sample.run(operands))
        if roots := [each for each in results if getattr(each, "requires_grad", False)]:
            seeds = [each.detach() for each in roots]
            results += torch.autograd.grad(roots, trained, seeds, allow_unused=True)
        return results

    data = _nbytes([operands, run()])  # which also compiles the kernels
    return Job(run, data, power and data**power, data)


def _ladders(given: call) -> Iterator[tuple[list[_Stretch], list[int], float | None]]:
    """Each way to grow: its forms, of which the first that is accepted is used, and its rungs."""
    shapes = [slot.shape for slot in _slots(given)]
    if any(0 in shape for shape in shapes):
        return
    sizes = {size for shape in shapes for size in shape if size > 1}
    for chosen in [{size} for size in sorted(sizes)] + [sizes] * (len(sizes) > 1):
        # A product or a factorisation of square matrices does more arithmetic than it has data.
        is_square = any(sum(size in chosen for size in shape) > 1 for shape in shapes)
        power = None if len(chosen) > 1 else 1.5 if is_square else 1
        yield [partial(_stretched, given, chosen, too) for too in (False, True)], _ELEMENTS, power
    if any(map(_is_pieces, given.args)):
        yield [partial(_repeated, given)], _PIECES, 1


def _climb(make: Callable[[int], Job], rungs: list[int]) -> tuple[int, list[str]]:
    before = None
    for rung in rungs:
        cost = Cost.of(make(rung))
        found = dwarfing(cost) + (outgrowing(before, cost) if before else [])
        next_peak = cost.peak * max(FACTOR, cost.peak / (before or cost).peak)
        if found or cost.seconds > _SLOW_SECONDS or next_peak > _LARGE_BYTES:
            break
        before = cost
    return rung, found


def _described(given: call) -> str:
    def change(value: Any) -> Any:
        if _is_pieces(value) and len(value) > 4:
            return f"{len(value)} tensors"
        return f"T{list(value.shape)}" if isinstance(value, T) else value

    shown = _mapped(given, change)
    parts = [*map(str, shown.args), *(f"{key}={value}" for key, value in shown.kwargs.items())]
    return f"({', '.join(parts)})".replace("'", "")


def check(entry: Entry, dtype: torch.dtype | None) -> list[str] | None:
    """What the first of an entry's calls to be flagged does, or None if none can be stretched."""
    if dtype and dtype not in entry.dtypes:
        return None
    dtype, found = dtype or entry.dtypes[0], None
    for forms, rungs, power in (ladder for given in entry.calls for ladder in _ladders(given)):
        for form in forms:
            try:
                rung, found = _climb(lambda n: _job(entry, form(n), dtype, power), rungs)  # noqa: B023
            except _REFUSALS:
                continue
            if found:
                return [f"{_described(form(rung))}: {each}" for each in found]
            break
    return found


def checks(dtype: torch.dtype | None) -> dict[str, Callable[[], list[str] | None]]:
    return {f"operators/{name}": partial(check, entry, dtype) for name, entry in cases().items()}
