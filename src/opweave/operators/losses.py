"""Losses other than cross-entropy over classes, and the distances that they use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core.dispatch.namespaces import aten
from opweave.core.promotion import promote_types
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Spec, composite, primitive

_PAIR = "Tensor self, Tensor target"
_REDUCTION = "int reduction=Mean"
NONE, MEAN, SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction not in (NONE, MEAN, SUM):
        raise RuntimeError(f"reduction must be 0 (none), 1 (mean) or 2 (sum), not {reduction}")
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@composite(f"mse_loss({_PAIR}, {_REDUCTION}) -> Tensor", expose=Expose.NOWHERE)
def mse_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    error = self - target
    return reduced(error * error, reduction)


@composite(f"l1_loss({_PAIR}, {_REDUCTION}) -> Tensor", expose=Expose.NOWHERE, out=False)
def l1_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduced((self - target).abs(), reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    inner = error.clamp(-delta, delta)
    return inner * (error - inner / 2)


@composite(
    f"smooth_l1_loss({_PAIR}, {_REDUCTION}, float beta=1.0) -> Tensor", expose=Expose.NOWHERE
)
def smooth_l1_loss(self: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if beta < 0:
        raise RuntimeError(f"beta must not be negative, but is {beta}")
    error = self - target
    return reduced(_huber(error, beta) / beta if beta else error.abs(), reduction)


@composite(f"huber_loss({_PAIR}, {_REDUCTION}, float delta=1.0) -> Tensor", expose=Expose.NOWHERE)
def huber_loss(self: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    if delta <= 0:
        raise RuntimeError(f"delta must be positive, but is {delta}")
    return reduced(_huber(self - target, delta), reduction)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else (losses * weight.expand_as(losses)).to(losses.dtype)


@primitive(
    f"binary_cross_entropy({_PAIR}, Tensor? weight=None, {_REDUCTION}) -> Tensor",
    expose=Expose.NOWHERE,
)
def binary_cross_entropy(self: Tensor, target: Tensor, weight: Any, reduction: int) -> Spec:
    if (self.shape, self.dtype) != (target.shape, target.dtype) or not self.is_floating_point():
        raise RuntimeError(
            f"expected floating point tensors of one shape and dtype, not {self.dtype} of "
            f"{self.shape} and {target.dtype} of {target.shape}"
        )
    return Spec(() if reduction else self._shape, self._dtype)


@binary_cross_entropy.kernel
def _(out: Spec, self: Array, target: Array, weight: Any, reduction: int) -> Any:
    for name, values in (("input", self), ("target", target)):
        if not np.all((values >= 0) & (values <= 1)):
            raise RuntimeError(f"all elements of {name} should be between 0 and 1")
    return NotImplemented


def _floored_logs(probability: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithms of a probability and of its complement, kept finite."""
    return probability.log().clamp_min(-100), (-probability).log1p().clamp_min(-100)


@binary_cross_entropy.decomposition
def _(self: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    yes, no = _floored_logs(self)
    return reduced(_weighted((target - 1) * no - target * yes, weight), reduction)


def _spread(grad: Tensor, slopes: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    return _weighted(slopes, weight) * (grad / slopes.numel() if reduction == MEAN else grad)


binary_cross_entropy.derivatives(
    self=lambda grad, self, target, weight, reduction: _spread(
        grad, (self - target) / (self * (1 - self)).clamp_min(1e-12), weight, reduction
    ),
    target=lambda grad, self, weight, reduction: _spread(
        grad, -aten.sub(*_floored_logs(self)), weight, reduction
    ),
)


@composite(
    f"binary_cross_entropy_with_logits({_PAIR}, Tensor? weight=None, Tensor? pos_weight=None, "
    f"{_REDUCTION}) -> Tensor",
    expose=Expose.FUNCTION,
)
def binary_cross_entropy_with_logits(
    self: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    positive = _weighted(target * aten.log_sigmoid(self), pos_weight)
    return reduced(_weighted((target - 1) * aten.log_sigmoid(-self) - positive, weight), reduction)


@composite(
    f"kl_div({_PAIR}, {_REDUCTION}, *, bool log_target=False) -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def kl_div(self: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    if log_target:
        return reduced(target.exp() * (target - self), reduction)
    return reduced(aten.xlogy(target, target) - target * self, reduction)


@composite(
    "poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, "
    "int reduction) -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = target.clamp_min(1)
        stirling = count * count.log() - count + (math.tau * count).log() / 2
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return reduced(losses, reduction)


@composite(f"soft_margin_loss({_PAIR}, {_REDUCTION}) -> Tensor", expose=Expose.NOWHERE)
def soft_margin_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduced(-aten.log_sigmoid(self * target), reduction)


@composite(
    f"hinge_embedding_loss({_PAIR}, float margin=1.0, {_REDUCTION}) -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def hinge_embedding_loss(self: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    apart = aten.where(target != 1, (margin - self).clamp_min(0), 0)
    return reduced(apart + aten.where(target != -1, self, 0), reduction)


_TWO_INPUTS = f"Tensor input1, Tensor input2, Tensor target, float margin=0.0, {_REDUCTION}"


def _require_one_rank(*tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        ranks = [tensor.ndim for tensor in tensors]
        raise RuntimeError(f"the tensors must have the same number of dimensions, not {ranks}")


@composite(f"margin_ranking_loss({_TWO_INPUTS}) -> Tensor", expose=Expose.FUNCTION, out=False)
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float, reduction: int
) -> Tensor:
    _require_one_rank(input1, input2, target)
    return reduced((target * (input2 - input1) + margin).clamp_min(0), reduction)


@composite(f"cosine_embedding_loss({_TWO_INPUTS}) -> Tensor", expose=Expose.FUNCTION, out=False)
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float, reduction: int
) -> Tensor:
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(
            f"expected vectors and a target for each, not {input1.shape}, {input2.shape} and "
            f"{target.shape}"
        )
    squares1, squares2 = ((each * each).sum(-1) + 1e-12 for each in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (squares1 * squares2).sqrt()
    unlike = aten.where(target == -1, (cosine - margin).clamp_min(0), 0)
    return reduced(aten.where(target == 1, 1 - cosine, unlike), reduction)


def triplet_loss(
    distance: Callable[[Tensor, Tensor], Tensor],
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    swap: bool,
    reduction: int,
) -> Tensor:
    _require_one_rank(anchor, positive, negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = aten.minimum(far, distance(positive, negative))
    return reduced((margin + near - far).clamp_min(0), reduction)


@composite(
    "triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1.0, "
    f"float p=2, float eps=1e-06, bool swap=False, {_REDUCTION}) -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: int,
) -> Tensor:
    def distance(x1: Tensor, x2: Tensor) -> Tensor:
        return aten.pairwise_distance(x1, x2, p, eps)

    return triplet_loss(distance, anchor, positive, negative, margin, swap, reduction)


def _as_rows(scores: Tensor) -> Tensor:
    if scores.ndim > 2 or (scores.ndim and scores.size(-1) == 0):
        raise RuntimeError(f"expected a vector or matrix of class scores, not {scores.shape}")
    return scores if scores.ndim == 2 else scores.reshape(1, -1)


@composite(
    f"multi_margin_loss({_PAIR}, Scalar p=1, Scalar margin=1, Tensor? weight=None, {_REDUCTION})"
    " -> Tensor",
    expose=Expose.NOWHERE,
)
def multi_margin_loss(
    self: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    scores = _as_rows(self)
    samples, classes = scores.shape
    if target.ndim > 1 or target.numel() != samples:
        raise RuntimeError(f"expected {samples} targets, not a tensor of {target.shape}")
    if weight is not None and weight.numel() != classes:
        raise RuntimeError(f"expected {classes} weights, not a tensor of {weight.shape}")
    chosen = target.reshape(samples, 1)
    hinges = (margin - scores.gather(1, chosen) + scores).clamp_min(0).pow(p)
    losses = hinges.scatter(1, chosen, 0).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(-1).gather(0, chosen.squeeze(1))
    return reduced(losses.reshape(target.shape), reduction)


@composite(f"multilabel_margin_loss({_PAIR}, {_REDUCTION}) -> Tensor", expose=Expose.NOWHERE)
def multilabel_margin_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    scores, labels = _as_rows(self), _as_rows(target)
    if scores.shape != labels.shape:
        raise RuntimeError(f"a target of {target.shape} does not fit an input of {self.shape}")
    listed = (labels < 0).cumsum(1) == 0
    labels = labels.masked_fill(~listed, 0)
    is_other = aten.zeros_like(labels).scatter_add(1, labels, listed.to(labels.dtype)) == 0
    hinges = (1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1)).clamp_min(0)
    losses = aten.where(listed.unsqueeze(2) & is_other.unsqueeze(1), hinges, 0).sum(1).mean(1)
    return reduced(losses.reshape(self.shape[:-1]), reduction)


@composite(
    "pairwise_distance(Tensor x1, Tensor x2, float p=2, float eps=1e-06, bool keepdim=False)"
    " -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
    return aten.linalg_vector_norm(x1 - x2 + eps, p, -1, keepdim)


@composite("pdist(Tensor self, float p=2) -> Tensor", expose=Expose.FUNCTION, out=False)
def pdist(self: Tensor, p: float) -> Tensor:
    if self.ndim != 2 or p < 0:
        raise RuntimeError(f"expected a matrix and p >= 0, not {self.ndim} dimensions and p={p}")
    first, second = aten.triu_indices(len(self), len(self), 1, device=self.device).unbind()
    return aten.linalg_vector_norm(self.index_select(0, first) - self.index_select(0, second), p, 1)


@composite(
    "cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int, eps: float) -> Tensor:
    common = promote_types(x1.dtype, x2.dtype)

    def direction(vectors: Tensor) -> Tensor:
        vectors = vectors.to(common)
        return vectors / aten.linalg_vector_norm(vectors, 2, dim, True).clamp_min(eps)

    first, second = aten.broadcast_tensors([x1, x2])
    return (direction(first) * direction(second)).sum(dim)
