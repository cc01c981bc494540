"""Turns the table's entries into arguments, and compares results."""

import numpy as np
import pytest

import opweave as torch
from tests.operators.table import T, cases

TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 2e-5, torch.complex64: 2e-5}
_CASES = cases()
every_entry = pytest.mark.parametrize("entry", _CASES.values(), ids=_CASES.keys())


def entries_where(condition):
    chosen = {name: entry for name, entry in _CASES.items() if condition(entry)}
    return pytest.mark.parametrize("entry", chosen.values(), ids=chosen.keys())


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def widened(array):
    array = np.asarray(array)
    if array.dtype.kind in "biu":
        return array.copy()
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def values_of(tensor):
    return widened(tensor.detach().numpy())


def contiguous(array):
    return torch.from_numpy(array.copy())


def scattered(array):
    """The same values with gaps between them, the dimensions reversed in memory, and an offset."""
    memory = np.zeros((*array.shape[::-1], 3), array.dtype)
    memory[..., 1] = array.T
    return torch.from_numpy(memory).select(-1, 1).permute(tuple(range(array.ndim))[::-1])


class Sample:
    """One call of an entry, with values drawn for a dtype."""

    def __init__(self, entry, call, dtype, seed=0):
        self.entry, self.call, self.dtype = entry, call, dtype
        self.slots = [v for v in leaves([call.args, [*call.kwargs.values()]]) if isinstance(v, T)]
        rng = np.random.default_rng(seed)
        self.arrays = [slot.array(dtype, rng) for slot in self.slots]

    def tensors(self, make=contiguous):
        return [make(array) for array in self.arrays]

    def arguments(self, operands):
        remaining = iter(operands)

        def fill(value):
            if type(value) in (list, tuple):
                return type(value)(map(fill, value))
            return next(remaining) if isinstance(value, T) else value

        return fill(self.call.args), {key: fill(value) for key, value in self.call.kwargs.items()}

    def run(self, operands, function=None, **extra):
        args, kwargs = self.arguments(operands)
        if self.entry.seeded:
            torch.manual_seed(0)
        return (function or self.entry.function)(*args, **kwargs, **extra)

    def run_with_backward(self):
        operands = self.tensors()
        for operand, slot in zip(operands, self.slots, strict=True):
            operand.requires_grad_(
                bool(self.entry.orders) and slot.grad and operand.dtype.kind in "fc"
            )
        results = [
            each for each in leaves(self.run(operands)) if getattr(each, "requires_grad", False)
        ]
        if results:
            torch.autograd.backward(results, [torch.ones_like(each) for each in results])

    def expected(self):
        with np.errstate(all="ignore"):
            return self.run(map(widened, self.arrays), self.entry.reference)

    def __repr__(self):
        shown = self.arguments(f"T{slot.shape}" for slot in self.slots)
        return f"{self.entry}{shown} in {self.dtype}"


def samples(entry, dtypes=None):
    return [Sample(entry, call, dtype) for dtype in dtypes or entry.dtypes for call in entry.calls]


def assert_agree(found, expected, sample):
    """Compare results with arrays, numbers or other results, to the precision of their dtype."""
    found, expected = leaves(found), leaves(expected)
    assert len(found) == len(expected), sample
    for got, want in zip(found, expected, strict=True):
        if not isinstance(got, torch.Tensor):
            assert got == pytest.approx(want), sample
            continue
        if isinstance(want, torch.Tensor):
            assert got.dtype is want.dtype, sample
            want = values_of(want)
        want = np.asarray(want)
        assert tuple(got.shape) == want.shape, sample
        if got.dtype.kind in "fc":
            coarsest = max(TOLERANCE.get(each, 1e-9) for each in (got.dtype, sample.dtype))
            tolerance = coarsest * sample.entry.slack
            np.testing.assert_allclose(
                values_of(got), want, tolerance, tolerance, err_msg=f"{sample}"
            )
        else:
            np.testing.assert_array_equal(got.numpy(), want.astype(got.dtype.numpy), f"{sample}")
