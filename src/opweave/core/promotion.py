"""Which dtype an operation on mixed operands has."""

from functools import cache
from typing import Any

from opweave.core import dtypes
from opweave.core.dtypes import dtype
from opweave.core.symbolic import SymBool, SymFloat, SymInt
from opweave.core.tensor import Tensor

_CATEGORY = {"b": 0, "u": 1, "i": 1, "q": 1, "f": 2, "c": 3}


def category(element: dtype) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return _CATEGORY[element.kind]


def can_cast(from_: dtype, to: dtype) -> bool:
    """Whether a result may be written to a tensor of dtype `to` without changing category."""
    return category(from_) <= category(to)


def _is_storage_only(element: dtype) -> bool:
    wide_unsigned = element.kind == "u" and element.itemsize > 1
    return wide_unsigned or element.kind == "q" or (element.kind, element.itemsize) == ("f", 1)


@cache
def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest dtype that is neither narrower nor of a lower category than either."""
    if not (isinstance(type1, dtype) and isinstance(type2, dtype)):
        raise TypeError(f"promote_types needs two dtypes, not {type1!r} and {type2!r}")
    if type1 is type2:
        return type1
    low, high = sorted((type1, type2), key=lambda each: (category(each), each.itemsize))
    if _is_storage_only(high) or (
        _is_storage_only(low) and not (low.kind == "u" and high.kind == "f")
    ):
        raise RuntimeError(f"{type1} and {type2} have no common type: convert one of them")
    if low is dtypes.float64:
        return dtypes.complex128
    if category(low) == category(high) and low.itemsize == high.itemsize:
        return dtypes.float32 if high.is_floating_point else dtypes.int16
    return high


def number_dtype(number: Any) -> dtype:
    """The dtype of a tensor made from a Python number."""
    if isinstance(number, bool | SymBool):
        return dtypes.bool
    if isinstance(number, int | SymInt):
        return dtypes.int64
    if isinstance(number, float | SymFloat):
        return dtypes.get_default_dtype()
    if isinstance(number, complex):
        return dtypes.get_default_dtype().to_complex()
    raise TypeError(f"expected a tensor or a number, not {type(number).__name__}")


def result_type(*operands: Any) -> dtype:
    """The dtype of an operation on tensors and numbers.

    Tensors with dimensions outrank those without, which outrank numbers. An operand of a lower
    rank counts only if its category is higher.
    """
    by_rank: dict[int, dtype] = {}
    for operand in operands:
        if isinstance(operand, Tensor):
            rank, element = (0 if operand._shape else 1), operand._dtype
        else:
            rank, element = 2, number_dtype(operand)
        by_rank[rank] = promote_types(by_rank.get(rank, element), element)
    result, *weaker = (by_rank[rank] for rank in sorted(by_rank))
    for element in weaker:
        if category(element) > category(result):
            result = result.to_complex() if result.is_floating_point else element
    return result
