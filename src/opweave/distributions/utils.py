"""Conversions and formulas that several distributions use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any

from opweave.autograd import enable_grad
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import broadcast_shapes
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.native.locks import cached_property
from opweave.operators.creation import tensor

Value = Tensor | float
Sizes = Sequence[int]
EULER = 0.5772156649015329


class lazy_property(cached_property[Any]):
    """Computed on first use, and with gradients even if that use is inside `no_grad`."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        with enable_grad():
            return super().__get__(instance, owner)


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the dtype and device of the first real tensor."""
    tensors = [each for each in values if isinstance(each, Tensor)]
    if len(tensors) < len(values):
        for each in values:
            if not isinstance(each, Tensor | Number):
                raise ValueError(f"a parameter is a tensor or a number, not {type(each).__name__}")
        # An integer tensor's dtype would truncate the numbers.
        dtype = next((x.dtype for x in tensors if x.is_floating_point()), None)
        like: Any = {
            "dtype": dtype or dtypes.get_default_dtype(),
            "device": tensors[0].device if tensors else None,
        }
        tensors = [x if isinstance(x, Tensor) else tensor(x, **like) for x in values]
    shape = broadcast_shapes(*[each._shape for each in tensors])
    return tuple([each if each._shape == shape else each.expand(shape) for each in tensors])


def draw_like(parameter: Tensor, shape: Sizes) -> Tensor:
    """Memory for noise that will be combined with `parameter`."""
    return aten.empty(shape, dtype=parameter.dtype, device=parameter.device)


def clamp_probs(probs: Tensor) -> Tensor:
    """Keep clear of 0 and 1, so that logarithms are finite."""
    margin = finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    inside = clamp_probs(probs)
    return inside.logit() if is_binary else inside.log()


def _triangle(side: int, diag: int, like: Tensor) -> list[Tensor]:
    if not -side <= diag < side:
        raise ValueError(f"a matrix of {side} rows has no diagonal {diag}")
    return list(aten.tril_indices(side, side, diag, device=like.device))


def triangle_side(count: int, diag: int) -> int:
    """The rows of a square matrix with `count` elements on and below its diagonal `diag`."""
    cut = diag * (diag + 1) // 2 if diag > 0 else 0  # the corners that a larger triangle loses
    rows = (math.isqrt(8 * (count + 2 * cut) + 1) - 1) // 2
    if rows * (rows + 1) // 2 != count + 2 * cut:
        raise ValueError(f"{count} numbers don't fill a square matrix up to its diagonal {diag}")
    return rows - diag


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The elements on and below the diagonal `diag`, row by row."""
    return mat[..., *_triangle(mat.shape[-1], diag, mat)]


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The reverse of `tril_matrix_to_vec`, with zeros elsewhere."""
    side = triangle_side(vec.shape[-1], diag)
    zeros = vec.new_zeros((*vec.shape[:-1], side, side))
    return aten.index_put(zeros, [*[None] * (vec.ndim - 1), *_triangle(side, diag, vec)], vec)


def sum_last(value: Tensor, count: int) -> Tensor:
    return value.sum(tuple(range(-count, 0))) if count else value


def times_log(weight: Tensor, logarithm: Tensor) -> Tensor:
    """The product, in which nothing times the logarithm of nothing is nothing."""
    return weight * aten.where((weight == 0) & logarithm.isinf(), 0, logarithm)


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of the beta function of the last dimension."""
    return concentration.lgamma().sum(-1) - concentration.sum(-1).lgamma()


def log_choose(total: Tensor, chosen: Tensor) -> Tensor:
    return (total + 1).lgamma() - (chosen + 1).lgamma() - (total - chosen + 1).lgamma()
