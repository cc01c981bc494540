"""Arguments for each type of a schema, and the ways to spoil a call."""

from __future__ import annotations

import math
from random import Random
from typing import Any, NamedTuple

import numpy as np

import opweave as torch
from opweave.schema import ListType, OptionalType, Type

HUGE = (2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**61, 2**62 + 1, 2**63 - 1)
INTEGERS = (-3, -2, -1, -1, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 9)
EXTREMES = (*HUGE, *(-each for each in HUGE), -(2**63), 2**64)
REALS = (0.0, -0.0, 0.5, 1.0, -1.0, 2.5, 1e-30, 1e12, -1e12, 1e300, math.inf, -math.inf, math.nan)
SIZES = (0, 0, 1, 1, 2, 3, 4, 7, 9, 17, 33)
DTYPES = (
    *(torch.float32,) * 6,
    *(torch.int64,) * 3,
    *(torch.float64, torch.bfloat16, torch.float16, torch.complex64),
    *(torch.int32, torch.int8, torch.uint8, torch.bool),
)
LAYOUTS = ("permuted", "gaps", "expanded", "overlapping", "unaligned", "channels last")
WORDS = ("", "none", "mean", "sum", "constant", "reflect", "circular", "same", "ij,jk", "L", "?")
MOST_ELEMENTS = 1 << 14


class Operand(NamedTuple):
    """A tensor to be made. Its elements repeat `values`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: tuple[Any, ...]
    layout: str = "contiguous"

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Operand:
        values = np.asarray(tensor._array).ravel()[:256].tolist()
        return cls(tuple(tensor.shape), tensor.dtype, tuple(values) or (0,))

    def make(self, rng: Random) -> torch.Tensor:
        shape = self.shape
        # Work on a huge tensor is slow and not stuck, so only empty ones keep huge sizes.
        while math.prod(shape) > MOST_ELEMENTS:
            shape = tuple(min(size, 33, max(shape) // 2) for size in shape)
        strides = self._strides(shape, rng)
        reach = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        offset = rng.randrange(3) * (self.layout == "gaps")
        count, width = 0 if 0 in shape else offset + reach, self.dtype.itemsize
        memory = np.empty(count * width + 1, np.uint8)
        start = int(self.layout == "unaligned")
        elements = memory[start : start + count * width].view(self.dtype.numpy)
        with np.errstate(all="ignore"):
            elements[:] = np.resize(np.array(self.values), count).astype(self.dtype.numpy)
        return torch.from_numpy(elements).as_strided(shape, strides, offset)

    def _strides(self, shape: tuple[int, ...], rng: Random) -> list[int]:
        order = list(range(len(shape)))
        if self.layout == "overlapping":
            return [rng.randrange(3) for _ in order]
        if self.layout == "permuted":
            rng.shuffle(order)
        elif self.layout == "channels last":
            order = order[:1] + order[2:] + order[1:2]
        strides, step = [0] * len(shape), 2 if self.layout == "gaps" else 1
        for dim in reversed(order):
            if self.layout != "expanded" or rng.random() < 0.4:
                strides[dim] = step
                step *= shape[dim] or 1
        return strides

    def __repr__(self) -> str:
        shown = ", ".join(f"{value:.20}" for value in map(str, self.values[:4]))
        return f"<{self.dtype.name}{list(self.shape)} {self.layout}: {shown}>"


def _integer(rng: Random) -> int:
    return rng.choice(EXTREMES if rng.random() < 0.25 else INTEGERS)


def _operand(rng: Random) -> Operand:
    shape = tuple(rng.choice(SIZES[:8]) for _ in range(rng.choice((0, 1, 1, 2, 2, 3, 4, 5))))
    return Operand(shape, rng.choice(DTYPES), (1, 0, 2, 1, 1))


_MAKERS = {
    "Tensor": _operand,
    "int": _integer,
    "SymInt": _integer,
    "float": lambda rng: rng.choice(REALS),
    "bool": lambda rng: rng.random() < 0.5,
    "Scalar": lambda rng: rng.choice((_integer(rng), rng.choice(REALS), rng.choice((True, 1j, 2)))),
    "str": lambda rng: rng.choice(WORDS),
    "ScalarType": lambda rng: rng.choice(DTYPES),
    "Device": lambda rng: "cpu",
    "Layout": lambda rng: torch.strided,
    "MemoryFormat": lambda rng: rng.choice((torch.contiguous_format, torch.channels_last)),
    "Storage": lambda rng: torch.UntypedStorage(rng.choice(SIZES)).fill_(1),
}


def invent(kind: Type, rng: Random) -> Any:
    """Any value of a schema's type."""
    if isinstance(kind, OptionalType):
        return None if rng.random() < 0.3 else invent(kind.elem, rng)
    if isinstance(kind, ListType):
        length = kind.size if kind.size and rng.random() < 0.7 else rng.randrange(5)
        return [invent(kind.elem, rng) for _ in range(length)]
    return _MAKERS.get(str(kind), lambda rng: None)(rng)


def _spoiled_operand(operand: Operand, rng: Random) -> Operand:
    shape, choice = list(operand.shape), rng.random()
    if choice < (0.6 if operand.dtype.kind == "i" else 0.15):
        pool = (*INTEGERS, *shape, *EXTREMES[:-1]) if operand.dtype.kind in "iu" else REALS
        values = list(operand.values)
        values[rng.randrange(min(len(values), math.prod(shape) or 1))] = rng.choice(pool)
        return operand._replace(values=tuple(values))
    match rng.randrange(6):
        case 0:
            return operand._replace(dtype=rng.choice(DTYPES))
        case 1:
            return operand._replace(layout=rng.choice(LAYOUTS))
        case 2 if shape:
            del shape[rng.randrange(len(shape))]
        case 3 | 4 if shape:
            dim = rng.randrange(len(shape))
            shape[dim] = rng.choice((0, 1, shape[dim] + 1, abs(shape[dim] - 1)))
        case _:
            shape.insert(rng.randint(0, len(shape)), rng.choice(SIZES[:6]))
    return operand._replace(shape=tuple(shape))


def spoil(kind: Type, value: Any, rng: Random) -> Any:
    """A value of the same type, most often close to the given one."""
    if value is None or rng.random() < 0.1:
        return invent(kind, rng)
    if isinstance(value, Operand):
        return _spoiled_operand(value, rng)
    if (listed := kind.is_list_like()) and isinstance(value, list) and value:
        items, place, choice = list(value), rng.randrange(len(value)), rng.random()
        if choice < 0.2:
            items[place : place + 1] = [items[place]] * rng.choice((0, 2))
            return items
        items[place] = spoil(listed.elem, items[place], rng)
        return [items[place]] * len(items) if choice < 0.35 else items
    if type(value) is int and rng.random() < 0.3:
        return value + rng.choice((-1, 1))
    return invent(kind, rng)


def map_leaves(change: Any, value: Any, kind: type = Operand) -> Any:
    """Apply `change` to each `kind` in nested lists."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple) and not isinstance(value, Operand):
        return [map_leaves(change, item, kind) for item in value]
    return value


def reshape_together(values: list[Any], rng: Random) -> list[Any]:
    """Change a size, dtype or layout wherever it occurs, so that the call tends to stay valid."""
    operands: list[Operand] = []
    map_leaves(operands.append, values)
    sizes, choice = sorted({size for each in operands for size in each.shape}), rng.random()
    if choice < 0.3 or not sizes:
        return map_leaves(lambda each: each._replace(layout=rng.choice(LAYOUTS)), values)
    if choice < 0.38:
        old, new = operands[0].dtype, rng.choice(DTYPES)
        return map_leaves(lambda x: x._replace(dtype=new) if x.dtype is old else x, values)
    renamed = {rng.choice(sizes): rng.choice(SIZES)}
    if choice > 0.85:
        renamed = {rng.choice(sizes): rng.choice(HUGE[:4]), rng.choice(sizes): 0}

    def rename(shape: Any) -> list[Any]:
        return [renamed.get(size, size) if type(size) is int else size for size in shape]

    if rng.random() < 0.5:
        values = [rename(each) if isinstance(each, list) else each for each in values]
    return map_leaves(lambda each: each._replace(shape=tuple(rename(each.shape))), values)
