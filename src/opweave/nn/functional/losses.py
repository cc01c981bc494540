"""Loss functions. `reduction` is "none", "mean" or "sum" throughout."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.promotion import promote_types, result_type
from opweave.core.tensor import Tensor
from opweave.operators.losses import reduced, triplet_loss
from opweave.operators.softmax import widened

_REDUCTIONS = ("none", "mean", "sum")
Legacy = bool | None


def reduction_name(reduction: str, size_average: Legacy, reduce: Legacy) -> str:
    """`reduction`, unless one of the two options that it replaced is given."""
    if size_average is None and reduce is None:
        return reduction
    reduction = "mean" if size_average is None or size_average else "sum"
    reduction = reduction if reduce is None or reduce else "none"
    warnings.warn(f"size_average and reduce are deprecated: use {reduction=}", stacklevel=4)
    return reduction


def _code(reduction: str, size_average: Legacy = None, reduce: Legacy = None) -> int:
    reduction = reduction_name(reduction, size_average, reduce)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return _REDUCTIONS.index(reduction)


def _require_same_shape(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.shape != input.shape:
        raise ValueError(
            f"{name} size ({tensor.shape}) must be the same as input size ({input.shape})"
        )


def _regression(
    operator: Any, input: Tensor, target: Tensor, weight: Tensor | None, code: int, *options: float
) -> Tensor:
    if input.shape != target.shape:
        warnings.warn(
            f"the target's size ({target.shape}) is different to the input's ({input.shape}): "
            "they are broadcast, which is probably a mistake",
            stacklevel=4,
        )
    if weight is None:
        return operator(input, target, code, *options)
    _require_same_shape("Weight", weight, input)
    losses = operator(input, target, 0, *options) * weight
    # Huber's weighted mean divides by the count; the others, by the sum of the weights.
    return losses.sum() / weight.sum() if code == 1 and not options else reduced(losses, code)


@overridable
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    return _regression(aten.l1_loss, input, target, weight, _code(reduction, size_average, reduce))


@overridable
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    return _regression(aten.mse_loss, input, target, weight, _code(reduction, size_average, reduce))


@overridable
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, rounded into a parabola below `beta`."""
    code = _code(reduction, size_average, reduce)
    return _regression(aten.smooth_l1_loss, input, target, None, code, beta)


@overridable
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared error, continued as a line above `delta`."""
    return _regression(aten.huber_loss, input, target, weight, _code(reduction), delta)


@overridable
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits against class indices or probabilities."""
    code = _code(reduction, size_average, reduce)
    return aten.cross_entropy_loss(input, target, weight, code, ignore_index, label_smoothing)


@overridable
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: None = None,
) -> Tensor:
    """`cross_entropy` of a linear layer, whose weight is `(classes, ..., in_features)`."""
    if options is not None:
        raise NotImplementedError("linear_cross_entropy does not support options")
    outputs = linear_weight.shape[:-1]
    if input.ndim not in (1, 2) or not outputs or (input.ndim == 1 and len(outputs) > 1):
        raise RuntimeError(f"a weight of {linear_weight.shape} does not fit input of {input.shape}")
    if linear_bias is not None:
        if linear_bias.shape != outputs:
            raise RuntimeError(f"expected a linear_bias of {outputs}, not {linear_bias.shape}")
        linear_bias = linear_bias.flatten()
    logits = aten.linear(input, linear_weight.flatten(0, -2), linear_bias).unflatten(-1, outputs)
    ignored = -100 if ignore_index is None else ignore_index
    return aten.cross_entropy_loss(
        logits, target, weight, _code(reduction), ignored, label_smoothing
    )


@overridable
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    ignore_index: int = -100,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each target class."""
    code = _code(reduction, size_average, reduce)
    return aten.nll_loss_nd(input, target, weight, code, ignore_index)


@overridable
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of independent probabilities."""
    _require_same_shape("Target", target, input)
    return aten.binary_cross_entropy(input, target, weight, _code(reduction, size_average, reduce))


@overridable
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without its loss of precision."""
    _require_same_shape("Target", target, input)
    code = _code(reduction, size_average, reduce)
    return aten.binary_cross_entropy_with_logits(input, target, weight, pos_weight, code)


@overridable
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The Kullback-Leibler divergence from log-probabilities. "batchmean" is its true mean."""
    if reduction == "mean" and size_average is None and reduce is None:
        warnings.warn(
            "reduction='mean' divides by the count of elements: the mean divergence is 'batchmean'",
            stacklevel=3,
        )
    reduction = reduction_name(reduction, size_average, reduce)
    per_sample = reduction == "batchmean"
    loss = aten.kl_div(
        input, target, _code("sum" if per_sample else reduction), log_target=log_target
    )
    return loss / input.size(0) if per_sample and input.ndim else loss


@overridable
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: Legacy = None,
    eps: float = 1e-8,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts under Poisson rates."""
    code = _code(reduction, size_average, reduce)
    return aten.poisson_nll_loss(input, target, log_input, full, eps, code)


@overridable
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of `target` under normal distributions with means `input`."""
    variance = var if isinstance(var, Tensor) else input.new_full(input.shape, var)
    if not variance.is_meta and (variance < 0).any():
        raise ValueError("var has negative entry/entries")
    if variance.shape != input.shape and variance.shape == input.shape[:-1]:
        variance = variance.unsqueeze(-1)
    broadcast = [own for own, size in zip(variance.shape, input.shape, strict=False) if own != size]
    if variance.ndim != input.ndim or broadcast not in ([], [1]):
        raise ValueError(f"var is of incorrect size: {variance.shape} for input of {input.shape}")
    dtype = promote_types(result_type(input, target), variance.dtype)
    input, variance = widened(input), widened(variance)  # float16 can't hold `eps` or `1 / eps`
    # The floor changes the value and not the gradient.
    variance = variance.detach().clamp_min(eps) + (variance - variance.detach())
    losses = (variance.log() + (input - target).square() / variance) / 2
    losses = losses + math.log(math.tau) / 2 if full else losses
    return reduced(losses, _code(reduction), dtype if dtype.is_floating_point else None)


@overridable
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of all alignments of each target sequence."""
    lengths = (input_lengths, target_lengths)
    return aten.ctc_loss(log_probs, targets, *lengths, blank, _code(reduction), zero_infinity)


@overridable
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The logistic loss for targets of 1 and -1."""
    return aten.soft_margin_loss(input, target, _code(reduction, size_average, reduce))


@overridable
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The logistic loss for targets of 0 and 1, averaged over the classes."""
    scores, labels = aten.broadcast_tensors([input, target.to(result_type(input, target))])
    losses = aten.binary_cross_entropy_with_logits(scores, labels, weight, None, 0)
    return reduced(losses.mean(-1), _code(reduction, size_average, reduce))


@overridable
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss between the target class and every other."""
    if p not in (1, 2) or (weight is not None and weight.ndim != 1):
        raise ValueError(f"p must be 1 or 2 (it is {p}), and weight one-dimensional")
    code = _code(reduction, size_average, reduce)
    return aten.multi_margin_loss(input, target, p, margin, weight, code)


@overridable
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss between the listed classes, up to the first -1, and the others."""
    return aten.multilabel_margin_loss(input, target, _code(reduction, size_average, reduce))


@overridable
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """A distance where the target is 1, and its shortfall from `margin` where it is -1."""
    return aten.hinge_embedding_loss(input, target, margin, _code(reduction, size_average, reduce))


@overridable
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss for `input1` ranking above (target 1) or below (-1) `input2`."""
    code = _code(reduction, size_average, reduce)
    return aten.margin_ranking_loss(input1, input2, target, margin, code)


@overridable
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """`1 - cosine` where the target is 1, and the cosine's excess over `margin` where it is -1."""
    code = _code(reduction, size_average, reduce)
    return aten.cosine_embedding_loss(input1, input2, target, margin, code)


def _check_margin(margin: float) -> None:
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")


@overridable
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: Legacy = None,
    reduce: Legacy = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss for `positive` being nearer to `anchor` than `negative` is."""
    _check_margin(margin)
    code = _code(reduction, size_average, reduce)
    return aten.triplet_margin_loss(anchor, positive, negative, margin, p, eps, swap, code)


@overridable
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with any distance."""
    _check_margin(margin)
    distance = distance_function or aten.pairwise_distance
    return triplet_loss(distance, anchor, positive, negative, margin, swap, _code(reduction))
