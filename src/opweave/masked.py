"""Reductions and softmax over the elements that a mask keeps. There are no masked tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opweave.core import dtypes
from opweave.core.tensor import Tensor
from opweave.core.type_info import iinfo

__all__ = ["amax", "amin", "log_softmax", "mean", "softmax", "std", "sum", "var"]
Dims = int | Sequence[int] | None
Mask = Tensor | None


def _filled(input: Tensor, mask: Mask, neutral: Any, dtype: Any) -> Tensor:
    input = input.to(dtype or input.dtype)
    if math.isinf(neutral) and not input.is_floating_point():
        neutral = iinfo(input.dtype).max if neutral > 0 else iinfo(input.dtype).min
    return input if mask is None else input.masked_fill(~mask.bool().expand_as(input), neutral)


def _count(input: Tensor, dim: Dims, keepdim: bool, mask: Mask) -> Tensor:
    return sum(input.new_ones(input.shape, dtype=dtypes.int64), dim, keepdim=keepdim, mask=mask)


def sum(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Any = None, mask: Mask = None
) -> Tensor:
    return _filled(input, mask, 0, dtype).sum(dim, keepdim, dtype=dtype)


def amax(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Any = None, mask: Mask = None
) -> Tensor:
    return _filled(input, mask, -math.inf, dtype).amax(() if dim is None else dim, keepdim)


def amin(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Any = None, mask: Mask = None
) -> Tensor:
    return _filled(input, mask, math.inf, dtype).amin(() if dim is None else dim, keepdim)


def mean(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Any = None, mask: Mask = None
) -> Tensor:
    total = sum(input, dim, keepdim=keepdim, dtype=dtype, mask=mask)
    return total / _count(input, dim, keepdim, mask)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: Any = None,
    mask: Mask = None,
) -> Tensor:
    if unbiased is not None and correction is not None:
        raise ValueError("give unbiased or correction, and not both")
    correction = int(unbiased is not False) if correction is None else correction
    offsets = input - mean(input, dim, keepdim=True, dtype=dtype, mask=mask)
    squares = _filled(offsets, mask, 0, dtype).abs().square().sum(dim, keepdim)
    return squares / (_count(input, dim, keepdim, mask).to(squares.dtype) - correction).clamp(min=0)


def std(input: Tensor, dim: Dims = None, unbiased: bool | None = None, **options: Any) -> Tensor:
    """The square root of `var`, whose options it takes."""
    return var(input, dim, unbiased, **options).sqrt()


def softmax(input: Tensor, dim: int, *, dtype: Any = None, mask: Mask = None) -> Tensor:
    return _filled(input, mask, -math.inf, dtype).softmax(dim)


def log_softmax(input: Tensor, dim: int, *, dtype: Any = None, mask: Mask = None) -> Tensor:
    return _filled(input, mask, -math.inf, dtype).log_softmax(dim)
