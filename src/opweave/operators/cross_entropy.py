"""Negative log likelihood, and cross-entropy from logits."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import cross_entropy as kernels
from opweave.kernels.rows import contiguous
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.softmax import check_floating, check_matches

_NONE, _MEAN, _SUM = kernels.NONE, kernels.MEAN, kernels.SUM
_ARGUMENTS = "Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index"
_WITH_DEFAULTS = (
    "Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100"
)


def _check_options(classes: int, weight: Tensor | None, reduction: int) -> None:
    if weight is not None and weight._shape != (classes,):
        raise RuntimeError(
            f"weight tensor should be defined for all {classes} classes, "
            f"but has size {list(weight._shape)}"
        )
    if reduction not in (_NONE, _MEAN, _SUM):
        raise RuntimeError(f"reduction must be 0 (none), 1 (mean) or 2 (sum), not {reduction}")


def _forward(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Spec, Spec]:
    check_floating(self._dtype)
    if len(self._shape) not in (1, 2):
        raise RuntimeError(f"input tensor should be 1D or 2D, but has size {list(self._shape)}")
    if len(target._shape) > 1:
        raise RuntimeError(f"0D or 1D target tensor expected, but got size {list(target._shape)}")
    if target._dtype is not dtypes.int64 and target._dtype is not dtypes.uint8:
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target._dtype}")
    batch = self._shape[:-1]
    if not batch and target.numel() != 1:
        raise ValueError(f"a 1D input needs one target, but got {target.numel()}")
    if batch and batch != target._shape:
        raise RuntimeError(
            f"size mismatch (got input: {list(self._shape)}, target: {list(target._shape)})"
        )
    _check_options(self._shape[-1], weight, reduction)
    if weight is not None:
        check_matches("weight", weight, weight._shape, self._dtype)
    return Spec(batch if reduction == _NONE else (), self._dtype), Spec((), self._dtype)


def _backward(grad_output: Tensor, self: Tensor, *rest: Any) -> Spec:
    *arguments, total_weight = rest
    output, total = _forward(self, *arguments)
    check_matches("grad_output", grad_output, output.shape, output.dtype)
    check_matches("total_weight", total_weight, total.shape, total.dtype)
    return Spec(self._shape, self._dtype)


class _Samples:
    """The rows whose target is not ignored, with their classes and weights."""

    def __init__(self, scores: Array, target: Array, weight: Array | None, ignored: int) -> None:
        targets = target.reshape(-1).astype(np.int64, copy=False)
        self.scores = scores.reshape(len(targets), scores.shape[-1])
        (self.rows,) = (targets != ignored).nonzero()
        self.classes = targets[self.rows]
        is_outside = self.classes.view(np.uint64) >= scores.shape[-1]
        if is_outside.any():
            raise IndexError(f"Target {self.classes[is_outside][0]} is out of bounds.")
        self.weights = np.ones(len(self.rows))
        if weight is not None:
            self.weights[:] = weight[self.classes]

    def loss(self, log_likelihoods: Array, reduction: int, is_batched: bool) -> tuple[Any, Any]:
        losses, total = -self.weights * log_likelihoods.astype(np.float64), self.weights.sum()
        if reduction != _NONE:
            return losses.sum() / total if reduction == _MEAN else losses.sum(), total
        spread = np.zeros(len(self.scores))
        spread[self.rows] = losses
        return spread, 0 if is_batched else total

    def slopes(self, grad: Array, reduction: int) -> Array:
        """The gradient of each sample's negative log likelihood."""
        grad = grad.astype(np.float64)
        if reduction == _NONE:
            return self.weights * grad.reshape(-1)[self.rows]
        # The saved total may have been rounded to 16 bits, or have overflowed them.
        return self.weights * (grad / self.weights.sum() if reduction == _MEAN else grad)


def _sample_weights(
    self: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: whether it counts, its class or else 0, and its weight or else 0."""
    target = target.reshape(self._shape[:-1]).to(dtypes.int64)
    counts = target != ignore_index
    classes = target * counts
    if weight is None:
        return counts, classes, counts.to(self._dtype)
    weights = weight.index_select(0, classes.flatten()).reshape(classes._shape)
    return counts, classes, aten.where(counts, weights, 0)


def _gradient_by(backward: str) -> Callable[..., Tensor]:
    def gradient(
        grad: Tensor,
        self: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: int,
        ignore_index: int,
        result1: Tensor,
    ) -> Tensor:
        return getattr(aten, backward)(grad, self, target, weight, reduction, ignore_index, result1)

    return gradient


nll_loss_forward = primitive(
    f"nll_loss_forward({_ARGUMENTS}) -> (Tensor output, Tensor total_weight)",
    expose=Expose.NOWHERE,
    out="output(output, total_weight)",
)(_forward)
nll_loss_forward.derivatives(self=_gradient_by("nll_loss_backward"))


@nll_loss_forward.kernel
def _(out: Any, self: Array, target: Array, weight: Any, reduction: int, ignored: int) -> Any:
    samples = _Samples(self, target, weight, ignored)
    return samples.loss(samples.scores[samples.rows, samples.classes], reduction, self.ndim == 2)


@nll_loss_forward.decomposition
def _(self: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    counts, classes, weights = _sample_weights(self, target, weight, ignored)
    picked = self.gather(-1, classes.unsqueeze(-1)).squeeze(-1)
    losses, total = aten.where(counts, -picked * weights, 0), weights.sum()
    if reduction == _NONE:
        return losses, aten.zeros_like(total) if self.ndim == 2 else total
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


nll_loss_backward = primitive(
    f"nll_loss_backward(Tensor grad_output, {_ARGUMENTS}, Tensor total_weight) -> Tensor",
    expose=Expose.NOWHERE,
    out="grad_input(grad_input)",
)(_backward)


@nll_loss_backward.kernel
def _(out: Spec, grad: Array, self: Array, target: Array, *rest: Any) -> Array:
    weight, reduction, ignored, _ = rest
    samples = _Samples(self, target, weight, ignored)
    result = np.zeros(samples.scores.shape, self.dtype)
    result[samples.rows, samples.classes] = -samples.slopes(grad, reduction)
    return result


@nll_loss_backward.decomposition
def _(grad: Tensor, self: Tensor, target: Tensor, *rest: Any) -> Tensor:
    weight, reduction, ignored, total_weight = rest
    counts, classes, weights = _sample_weights(self, target, weight, ignored)
    slopes = weights * (grad / total_weight.detach() if reduction == _MEAN else grad)
    is_target = classes.unsqueeze(-1) == aten.arange(self._shape[-1], device=self.device)
    return aten.where(is_target & counts.unsqueeze(-1), -slopes.unsqueeze(-1), 0)


# `nll_loss_forward` of `log_softmax`, without storing that or the gradient that passes through it.
_fused_cross_entropy = primitive(
    f"_fused_cross_entropy({_ARGUMENTS}) -> (Tensor output, Tensor total_weight)",
    expose=Expose.NOWHERE,
    out=False,
)(_forward)
_fused_cross_entropy.derivatives(self=_gradient_by("_fused_cross_entropy_backward"))


def _run_fused(family: Any, self: Array, target: Array, *rest: Any) -> None:
    weight, reduction, ignored, losses, last = rest
    rows = contiguous(self.reshape(target.size, self.shape[-1]))
    operands = (rows, target.reshape(-1)) + (() if weight is None else (weight,))
    run = family(self.dtype, target.dtype, weight is not None)
    try:
        run(*operands, kernels.row_reduction(reduction, self.ndim), ignored, losses.ravel(), last)
    except IndexError:
        _Samples(self, target, weight, ignored)  # its error names the target
        raise


@_fused_cross_entropy.kernel
def _(out: Any, *arguments: Any) -> Any:
    loss, total = out[0].allocate(), out[1].allocate()
    _run_fused(kernels.cross_entropy_kernel, *arguments, loss, total.reshape(1))
    return loss, total


@_fused_cross_entropy.decomposition
def _(self: Tensor, *rest: Any) -> Any:
    return aten.nll_loss_forward(self.log_softmax(-1), *rest)


_fused_cross_entropy_backward = primitive(
    f"_fused_cross_entropy_backward(Tensor grad_output, {_ARGUMENTS}, Tensor total_weight)"
    " -> Tensor",
    expose=Expose.NOWHERE,
    out=False,
)(_backward)


@_fused_cross_entropy_backward.kernel
def _(out: Spec, grad: Array, self: Array, target: Array, *rest: Any) -> Array:
    result = out.allocate()
    rows = result.reshape(target.size, self.shape[-1])
    _run_fused(kernels.cross_entropy_backward_kernel, self, target, *rest[:3], grad, rows)
    return result


@_fused_cross_entropy_backward.decomposition
def _(grad: Tensor, self: Tensor, *rest: Any) -> Tensor:
    logs = self.log_softmax(-1)
    of_logs = aten.nll_loss_backward(grad, logs, *rest)
    return aten._log_softmax_backward_data(of_logs, logs, -1, self._dtype)


@composite(f"nll_loss({_WITH_DEFAULTS}) -> Tensor", expose=Expose.NOWHERE)
def nll_loss(*arguments: Any) -> Tensor:
    return aten.nll_loss_forward.default(*arguments)[0]


def _over_positions(
    loss: Callable[..., Any],
    self: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
) -> Tensor:
    """Apply a loss on rows to scores of size [C], [N, C] or [N, C, ...]."""
    rank = len(self._shape)
    if rank == 0:
        raise ValueError("Expected 1 or more dimensions (got 0)")
    if rank > 1 and self._shape[0] != target.size(0):
        raise ValueError(
            f"Expected input batch_size ({self._shape[0]}) to match "
            f"target batch_size ({target._shape[0]})."
        )
    if rank <= 2:
        return loss(self, target, weight, reduction, ignored)[0]
    positions = (self._shape[0], *self._shape[2:])
    if target._shape != positions:
        raise RuntimeError(f"Expected target size {list(positions)}, got {list(target._shape)}")
    rows = self.permute(0, *range(2, rank), 1).reshape(prod(positions), self._shape[1])
    result = loss(rows, target.reshape(prod(positions)), weight, reduction, ignored)[0]
    return result.reshape(positions) if reduction == _NONE else result


@composite(f"nll_loss_nd({_WITH_DEFAULTS}) -> Tensor", expose=Expose.NOWHERE, out=False)
def nll_loss_nd(*arguments: Any) -> Tensor:
    return _over_positions(aten.nll_loss_forward.default, *arguments)


def _class_dim(scores: Tensor) -> int:
    return 0 if len(scores._shape) <= 1 else 1


def _weighted_class_sum(terms: Tensor, weight: Tensor | None) -> Tensor:
    if weight is not None:
        terms = terms * weight.reshape(*weight._shape, *(1,) * (terms.ndim - 2))
    return terms.sum(_class_dim(terms))


def _with_probabilities(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, smoothing: float
) -> Tensor:
    classes = self.size(_class_dim(self))
    _check_options(classes, weight, reduction)
    if smoothing > 0 and classes != 0:
        target = target * (1 - smoothing) + smoothing / classes
    losses = -_weighted_class_sum(self.log_softmax(_class_dim(self)) * target, weight)
    if reduction == _MEAN:
        return losses.sum() / (0 if classes == 0 else losses.numel())
    return losses if reduction == _NONE else losses.sum()


def _with_smoothing(
    self: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    logs = self.log_softmax(_class_dim(self))
    sharp = aten.nll_loss_nd(logs, target, weight, reduction, ignored)
    uniform = -_weighted_class_sum(logs, weight) / self._shape[_class_dim(self)]
    counts, _, weights = _sample_weights(uniform.unsqueeze(-1), target, weight, ignored)
    uniform = aten.where(counts, uniform, 0)
    if reduction != _NONE:
        uniform = uniform.sum() / weights.sum() if reduction == _MEAN else uniform.sum()
    return sharp * (1 - smoothing) + uniform * smoothing


@composite(
    f"cross_entropy_loss({_WITH_DEFAULTS}, float label_smoothing=0.) -> Tensor",
    expose=Expose.NOWHERE,
    out=False,
)
def cross_entropy_loss(
    self: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0, but got {smoothing}")
    is_same_shape = self.ndim == target.ndim and self._shape == target._shape
    if is_same_shape and (target._dtype.kind == "f" or self._shape != (1,)):
        if target._dtype.kind != "f":
            raise RuntimeError(
                "Expected floating point type for target with class probabilities, "
                f"got {target._dtype}"
            )
        if ignored >= 0:
            raise RuntimeError("ignore_index is not supported for floating point target")
        return _with_probabilities(self, target, weight, reduction, smoothing)
    if smoothing > 0:
        return _with_smoothing(self, target, weight, reduction, ignored, smoothing)
    fused = aten._fused_cross_entropy.default
    return _over_positions(fused, self, target, weight, reduction, ignored)
