"""The table of operators that every operator test is driven from.

Each module of this package lists the `ENTRIES` of one family.
"""

import functools
import importlib
import pkgutil
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import opweave as torch

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.uint8)
COMPLEX = (torch.complex128,)
REALS = FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX
EVERYTHING = (*NUMBERS, torch.bool)


class T:
    """A tensor argument, of the dtype under test unless it names its own.

    Its values are `values`, or are distinct, away from integers and drawn from `low` to `high`.
    """

    def __init__(self, *shape, low=-3, high=3, dtype=None, values=None, grad=True):
        self.shape = shape if values is None else np.shape(values)
        self.low, self.high, self.dtype, self.values, self.grad = low, high, dtype, values, grad

    def array(self, dtype, rng):
        dtype = self.dtype or dtype
        if self.values is not None:
            values = np.array(self.values)
        elif dtype.kind == "b":
            values = rng.random(self.shape) < 0.5
        elif dtype.kind in "iu":
            low = max(self.low, 0) if dtype.kind == "u" else self.low
            values = rng.integers(int(np.ceil(low)), int(self.high), self.shape, endpoint=True)
        else:
            values = rng.uniform(self.low, self.high, self.shape)
            if dtype.kind == "c":
                values = values + 1j * rng.uniform(self.low, self.high, self.shape)
        return np.asarray(values).astype(dtype.numpy)


class call:
    """The arguments of one call. `T`s may also be inside lists and tuples."""

    def __init__(self, /, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


@dataclass
class Entry:
    """An operator, such as "add", "Tensor.view", "nn.functional.gelu" or "ops.aten.slice".

    `reference` takes the same arguments with NumPy arrays, floats widened to double precision.
    """

    name: str
    reference: Any
    calls: list[call]
    dtypes: tuple = FLOATS
    # The dtype of the first result, given the dtype under test.
    result: Any = None
    errors: list[tuple[type, call]] = field(default_factory=list)
    # How many orders of gradients are compared with finite differences.
    orders: int = 2
    # Whether a result may share memory with an argument.
    aliases: bool = False
    # Whether the result's shape or value can't be known without data.
    needs_data: bool = False
    # Multiplies the tolerance, for ill-conditioned operators.
    slack: float = 1
    # Whether the results are random. Each call then starts from one seed, and the reference gives
    # the lowest and the highest values that they may have.
    seeded: bool = False

    @property
    def function(self):
        return functools.reduce(getattr, self.name.split("."), torch)

    def __str__(self):
        return self.name


def promoted_to_float(dtype):
    return dtype if dtype.kind in "fc" else torch.float32


def always(dtype):
    return lambda _: dtype


def cases():
    """Each entry with a test id such as "arithmetic-add"."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        for entry in importlib.import_module(f"{__name__}.{module.name}").ENTRIES:
            name = f"{module.name}-{entry}"
            found[name + "'" * sum(each.rstrip("'") == name for each in found)] = entry
    return found
