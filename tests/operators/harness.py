"""Turns the table's entries into arguments, and compares results."""

import numpy as np
import pytest

import opweave as torch
from tests.operators.table import T, cases

TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 2e-5, torch.complex64: 2e-5}
DOUBLES = (torch.float64, torch.complex128)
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
    return widened(tensor.numpy(force=True))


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
        self.slots = slots_of(call)
        rng = np.random.default_rng(seed)
        self.arrays = [slot.array(dtype, rng) for slot in self.slots]

    @property
    def varied(self):
        """The positions of the tensors whose gradients can be measured."""
        doubles = [each.numpy for each in DOUBLES]
        return [i for i, x in enumerate(self.arrays) if x.dtype in doubles and self.slots[i].grad]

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


def small(entry, limit):
    """The samples whose tensors have fewer elements than `limit`, or else the smallest one."""

    def size(sample):
        return max([each.size for each in sample.arrays], default=0)

    every = samples(entry, entry.dtypes[:1])
    return [each for each in every if size(each) < limit] or [min(every, key=size)]


def slots_of(call):
    return [each for each in leaves([call.args, [*call.kwargs.values()]]) if isinstance(each, T)]


def takes_tensors(entry):
    return any(map(slots_of, entry.calls))


def is_differentiable(entry):
    """Whether, in double precision, a float comes from an argument that may be varied."""
    result = entry.result(torch.float64) if entry.result else torch.float64
    slots = [slot for call in entry.calls for slot in slots_of(call) if slot.grad]
    has_input = any(slot.dtype in (None, *DOUBLES) for slot in slots)
    return entry.orders and {*DOUBLES} & {*entry.dtypes} and result in DOUBLES and has_input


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
