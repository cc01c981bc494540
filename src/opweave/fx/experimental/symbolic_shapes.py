"""Questions about symbolic numbers, under the names that PyTorch gives them."""

from __future__ import annotations

import functools
import operator
from typing import Any

from opweave.core import pytree
from opweave.core.symbolic import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    Symbol,
    Symbolic,
    expect_true,
    guard_or_false,
    statically_known_true,
    sym_not,
)
from opweave.core.symbolic import free_symbols as _symbols_in
from opweave.core.tensor import Tensor

__all__ = [
    "GuardOnDataDependentSymNode",
    "ShapeEnv",
    "expect_true",
    "free_symbols",
    "free_unbacked_symbols",
    "guard_bool",
    "guard_float",
    "guard_int",
    "guard_or_false",
    "guard_or_true",
    "has_free_symbols",
    "is_concrete_int",
    "statically_known_false",
    "statically_known_true",
    "sym_and",
    "sym_eq",
    "sym_or",
]

guard_bool, guard_float, guard_int = bool, float, operator.index


def _numbers(val: Any) -> list[Symbolic]:
    found: list[Any] = []
    for each in pytree.tree_iter(val):
        if isinstance(each, Tensor):
            found += [*each._shape, *(each._strides or ()), each._offset]
        else:
            found += each if isinstance(each, tuple) else [each]
    return [each for each in found if isinstance(each, Symbolic)]


def free_symbols(val: Any) -> set[Symbol]:
    """The symbols in a tree of numbers and tensors."""
    return {symbol for each in _numbers(val) for symbol in _symbols_in(each.node.expr)}


def free_unbacked_symbols(val: Any) -> set[Symbol]:
    """The symbols whose values come from a tensor's data."""
    return {s for n in _numbers(val) for s in free_symbols(n) if s not in n.node.shape_env.hints}


def has_free_symbols(val: Any) -> bool:
    return bool(free_symbols(val))


def is_concrete_int(a: Any) -> bool:
    return not has_free_symbols(a)


def guard_or_true(a: Any) -> bool:
    """`bool(a)`, or True where that depends on a tensor's data."""
    return not guard_or_false(sym_not(a))


def statically_known_false(x: Any) -> bool:
    return statically_known_true(sym_not(x))


def sym_and(x: Any, *others: Any) -> Any:
    return functools.reduce(operator.and_, others, x)


def sym_or(x: Any, *others: Any) -> Any:
    return functools.reduce(operator.or_, others, x)


def sym_eq(x: Any, y: Any) -> Any:
    """`x == y` for numbers or sequences of them, without a guard."""
    if isinstance(x, tuple | list) and isinstance(y, tuple | list):
        return len(x) == len(y) and sym_and(True, *map(sym_eq, x, y))
    return x == y
