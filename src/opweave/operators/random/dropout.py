"""Operators that add noise while training, and are plain functions otherwise."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite
from opweave.operators.declare.primitive import Composite
from opweave.operators.random.draws import GENERATOR, SEEDED, Source
from opweave.operators.random.fills import check_kind, check_probability

# What SELU tends to for very negative inputs, negated.
_SELU_DEPTH = 1.7580993408473766
# The factor and the addend, if there is one, that drop some elements of a tensor.
Noise = tuple[Any, Tensor | None]


def _keep_elements(input: Tensor, p: float) -> Any:
    return aten.empty_like(input).bernoulli_(1 - p)


def _keep_channels(input: Tensor, p: float) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError(f"dropping channels needs 2 dimensions or more, not {input.ndim}")
    shape: Shape = (*input._shape[:2], *[1] * (input.ndim - 2))
    return input.new_empty(shape).bernoulli_(1 - p)


def _keeping_mean(kept: Tensor, p: float) -> Noise:
    return kept.div_(1 - p), None


def _keeping_mean_and_variance(kept: Tensor, p: float) -> Noise:
    scale = ((_SELU_DEPTH**2 * p + 1) * (1 - p)) ** -0.5
    return kept * scale, (kept + (p - 1)) * (_SELU_DEPTH * scale)


class Dropout(Composite):
    """Applies noise that is made from a mask of what to keep."""

    def __init__(
        self, name: str, keep: Callable[[Tensor, float], Tensor], rescale: Callable[..., Noise]
    ) -> None:
        schema = f"{name}(Tensor input, float p, bool train) -> Tensor"
        body = partial(self._apply, operator.mul, operator.add)
        super().__init__([schema], body, inplace=True, out=False, tags=SEEDED)
        self.keep, self.rescale = keep, rescale

    def _apply(self, times: Kernel, plus: Kernel, input: Tensor, p: float, train: bool) -> Tensor:
        check_probability(p)
        if not train or p == 0:
            return input
        factor, addend = (0, None) if p == 1 else self.rescale(self.keep(input, p), p)
        return times(input, factor) if addend is None else plus(times(input, factor), addend)

    def install_variant(self, op: OpOverload, kernel: Kernel) -> None:
        # The generated kernel would write to its tensor even when not training.
        super().install_variant(op, partial(self._apply, operator.imul, operator.iadd))


Dropout("dropout", _keep_elements, _keeping_mean)
Dropout("feature_dropout", _keep_channels, _keeping_mean)
Dropout("alpha_dropout", _keep_elements, _keeping_mean_and_variance)
Dropout("feature_alpha_dropout", _keep_channels, _keeping_mean_and_variance)


def _scale(p: float, train: bool | None) -> float:
    return 1.0 if train is False else 0.0 if p == 1 else 1 / (1 - p)


@composite("native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)", tags=SEEDED)
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return input.clone(), aten.ones_like(input, dtype=dtypes.bool)
    check_probability(p)
    mask = aten.empty_like(input, dtype=dtypes.bool).bernoulli_(1 - p)
    return input * mask * _scale(p, train), mask


@native_dropout.derivative("input")
def _(grad: Tensor, result1: Tensor, p: float, train: bool | None) -> Any:
    return aten.native_dropout_backward(grad, result1, _scale(p, train))


@composite(
    "native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor",
    expose=Expose.NOWHERE,
)
def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * mask * scale


@composite(
    "rrelu(Tensor self, Scalar lower=0.125, Scalar upper=0.33333333333333331, "
    f"bool training=False, {GENERATOR}) -> Tensor",
    expose=Expose.FUNCTION,
    inplace=True,
    out=False,
    tags=SEEDED,
)
def rrelu(self: Tensor, lower: float, upper: float, training: bool, generator: Source) -> Any:
    check_kind(self, "f")
    if not lower <= upper:
        raise RuntimeError(f"lower={lower} must not exceed upper={upper}")
    if not training:
        return aten.leaky_relu(self, (lower + upper) / 2)
    slopes = self.new_empty(self._shape, dtype=dtypes.float64)
    slopes = slopes.uniform_(lower, upper, generator=generator).to(self._dtype)
    return self * aten.ones_like(self).masked_scatter(self <= 0, slopes)
