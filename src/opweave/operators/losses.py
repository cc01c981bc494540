"""Losses other than cross-entropy, and the measures of likeness that they use."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from math import pi
from typing import Any

from opweave.core import dtypes, geometry, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.operators.contractions import dot_along
from opweave.operators.declare import Expose, composite
from opweave.operators.softmax import widened

NONE, MEAN, SUM = range(3)
_PAIR = "Tensor self, Tensor target"
_LOWEST_LOG = -100  # keeps the loss of a certain and wrong prediction finite
_TINY = 1e-12


def _loss(name: str, arguments: str, *, in_torch: bool = False) -> Callable[[Any], Any]:
    expose = Expose.FUNCTION if in_torch else Expose.NOWHERE
    return composite(f"{name}({arguments}) -> Tensor", expose=expose)


def _widened(*tensors: Tensor) -> tuple[Any, ...]:
    """The result's dtype, then the tensors in the dtype to compute in."""
    common = reduce(promotion.promote_types, [each._dtype for each in tensors])
    if len(tensors) == 2:
        common = promotion.result_type(*tensors)
    if not common.is_floating_point:
        raise NotImplementedError(f"expected floating point tensors, not {common}")
    return common, *[each.to(dtypes.accumulator(common)) for each in tensors]


def reduced(losses: Tensor, reduction: int, dtype: dtypes.dtype | None = None) -> Tensor:
    if reduction not in (NONE, MEAN, SUM):
        raise RuntimeError(f"reduction must be 0 (none), 1 (mean) or 2 (sum), not {reduction}")
    if reduction != NONE:
        losses = losses.mean() if reduction == MEAN else losses.sum()
    return losses if dtype is None else losses.to(dtype)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses
    geometry.check_expands_to(weight._shape, losses._shape)
    return losses * weight


@_loss("mse_loss", f"{_PAIR}, int reduction=Mean")
def mse_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    dtype, x, y = _widened(self, target)
    return reduced((x - y).square(), reduction, dtype)


@_loss("l1_loss", f"{_PAIR}, int reduction=Mean")
def l1_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduced((self - target).abs(), reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    limited = error.clamp(-delta, delta)
    return limited * error.sub(limited, alpha=0.5)


@_loss("smooth_l1_loss", f"{_PAIR}, int reduction=Mean, float beta=1.0")
def smooth_l1_loss(self: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if not beta >= 0:
        raise RuntimeError(f"beta must not be negative, but is {beta}")
    dtype, x, y = _widened(self, target)
    return reduced(_huber(x - y, beta) / beta if beta else (x - y).abs(), reduction, dtype)


@_loss("huber_loss", f"{_PAIR}, int reduction=Mean, float delta=1.0")
def huber_loss(self: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    if not delta > 0:
        raise RuntimeError(f"delta must be positive, but is {delta}")
    dtype, x, y = _widened(self, target)
    return reduced(_huber(x - y, delta), reduction, dtype)


def _log_chances(x: Tensor) -> tuple[Tensor, Tensor]:
    """The log probabilities of yes and of no."""
    return x.log().clamp_min(_LOWEST_LOG), (-x).log1p().clamp_min(_LOWEST_LOG)


def _surprise(x: Tensor, target: Tensor) -> Tensor:
    yes, no = _log_chances(x)
    return (target - 1) * no - target * yes


@_loss("binary_cross_entropy", f"{_PAIR}, Tensor? weight=None, int reduction=Mean")
def binary_cross_entropy(self: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    if self._dtype is not target._dtype or self._shape != target._shape:
        raise RuntimeError(
            f"the target ({target._dtype}, size {list(target._shape)}) must match the input "
            f"({self._dtype}, size {list(self._shape)})"
        )
    dtype, x, y = _widened(self, target)
    for name, each in (("input", x), ("target", y)):
        message = f"all elements of {name} should be between 0 and 1"
        aten._assert_async((each.clamp(0, 1) == each).all(), message)
    return reduced(_weighted(_surprise(x, y), weight), reduction, dtype)


# Through the clamped logarithms, a certain and wrong prediction would get no gradient.
@binary_cross_entropy.derivative("self", "target", "weight")
def _(
    grad: Tensor, needs: tuple[bool, ...], self: Tensor, target: Tensor, weight: Any, reduction: int
) -> tuple[Any, ...]:
    _, x, y, grad = _widened(self, target, grad)
    each = (grad / x.numel() if reduction == MEAN else grad).expand(x._shape)
    scaled = _weighted(each, weight)
    return (
        scaled * (x - y) / (x * (1 - x)).clamp_min(_TINY) if needs[0] else None,
        -scaled * aten.sub(*_log_chances(x)) if needs[1] else None,
        each * _surprise(x, y) if needs[2] else None,
    )


@_loss(
    "binary_cross_entropy_with_logits",
    f"{_PAIR}, Tensor? weight=None, Tensor? pos_weight=None, int reduction=Mean",
    in_torch=True,
)
def binary_cross_entropy_with_logits(
    self: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int
) -> Tensor:
    if not target._dtype.is_floating_point:
        raise RuntimeError(f"the target must be floating point, not {target._dtype}")
    _, x, y = _widened(self, target)
    yes = _weighted(y * aten.log_sigmoid(x), pos_weight)
    losses = (y - 1) * aten.log_sigmoid(-x) - yes
    return reduced(_weighted(losses, weight), reduction, target._dtype)


@_loss("kl_div", f"{_PAIR}, int reduction=Mean, *, bool log_target=False", in_torch=True)
def kl_div(self: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    dtype, x, y = _widened(self, target)
    return reduced(y.exp() * (y - x) if log_target else y.xlogy(y) - y * x, reduction, dtype)


@_loss(
    "poisson_nll_loss",
    "Tensor input, Tensor target, bool log_input, bool full, float eps, int reduction",
    in_torch=True,
)
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    dtype = promotion.result_type(input, target)
    input, target = widened(input), widened(target)  # in float16, `eps` would round to zero
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = target.clamp_min(1)
        stirling = count * count.log() - count + 0.5 * (2 * pi * count).log()
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return reduced(losses, reduction, dtype if dtype.is_floating_point else None)


@_loss("soft_margin_loss", f"{_PAIR}, int reduction=Mean")
def soft_margin_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    dtype, x = _widened(self)
    return reduced(-aten.log_sigmoid(x * target), reduction, dtype)


@_loss("hinge_embedding_loss", f"{_PAIR}, float margin=1.0, int reduction=Mean", in_torch=True)
def hinge_embedding_loss(self: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    apart = aten.where(target != 1, (margin - self).clamp_min(0), 0)
    return reduced(apart + aten.where(target != -1, self, 0), reduction)


_COMPARED = "Tensor input1, Tensor input2, Tensor target, float margin=0.0, int reduction=Mean"


def _check_same_rank(*tensors: Tensor) -> None:
    if len({each.ndim for each in tensors}) > 1:
        sizes = ", ".join(str(list(each._shape)) for each in tensors)
        raise RuntimeError(f"the inputs must have equally many dimensions, but have sizes {sizes}")


@_loss("margin_ranking_loss", _COMPARED, in_torch=True)
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float, reduction: int
) -> Tensor:
    _check_same_rank(input1, input2, target)
    return reduced((margin - target * (input1 - input2)).clamp_min(0), reduction)


@_loss("cosine_embedding_loss", _COMPARED, in_torch=True)
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float, reduction: int
) -> Tensor:
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(
            "expected vectors and one target, or matrices and a vector of targets, but got sizes "
            f"{list(input1._shape)}, {list(input2._shape)} and {list(target._shape)}"
        )
    dtype = promotion.result_type(input1, input2)
    dtype = dtype if dtype.is_floating_point else dtypes.get_default_dtype()
    _, x, y = _widened(input1.to(dtype), input2.to(dtype))
    squares = ((x * x).sum(-1) + _TINY) * ((y * y).sum(-1) + _TINY)
    cosine = (x * y).sum(-1) / squares.sqrt()
    apart = aten.where(target == -1, (cosine - margin).clamp_min(0), 0)
    return reduced(aten.where(target == 1, 1 - cosine, apart), reduction, dtype)


def triplet_loss(
    distance: Callable[[Tensor, Tensor], Tensor],
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    swap: bool,
    reduction: int,
) -> Tensor:
    _check_same_rank(anchor, positive, negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = aten.minimum(far, distance(positive, negative))
    return reduced((margin + near - far).clamp_min(0), reduction)


@_loss(
    "triplet_margin_loss",
    "Tensor anchor, Tensor positive, Tensor negative, float margin=1.0, float p=2.0, "
    "float eps=1e-06, bool swap=False, int reduction=Mean",
    in_torch=True,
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
    distance = partial(aten.pairwise_distance, p=p, eps=eps)
    return triplet_loss(distance, anchor, positive, negative, margin, swap, reduction)


def _as_scores(self: Tensor, target: Tensor) -> tuple[Any, ...]:
    """The result's dtype, and `self` with a row for each sample and a column for each class."""
    if self.ndim > 2 or (self._shape and self._shape[-1] == 0):
        raise RuntimeError(f"expected scores for one or more classes, not size {list(self._shape)}")
    if target._dtype is not dtypes.int64:
        raise RuntimeError(f"the target must be torch.int64, not {target._dtype}")
    return _widened(self.reshape((1, 1, *self._shape)[-2:]))


@_loss(
    "multi_margin_loss",
    f"{_PAIR}, Scalar p=1, Scalar margin=1, Tensor? weight=None, int reduction=Mean",
)
def multi_margin_loss(
    self: Tensor, target: Tensor, p: int, margin: float, weight: Any, reduction: int
) -> Tensor:
    dtype, scores = _as_scores(self, target)
    samples, classes = scores._shape
    if p not in (1, 2):
        raise RuntimeError(f"p must be 1 or 2, not {p}")
    if target.ndim > 1 or target.numel() != samples:
        raise RuntimeError(f"expected {samples} targets, but got size {list(target._shape)}")
    if weight is not None and (weight.ndim > 1 or weight.numel() != classes):
        raise RuntimeError(f"expected {classes} weights, but got size {list(weight._shape)}")
    right = target.reshape(samples, 1)
    excess = (margin - scores.gather(1, right) + scores).relu().scatter(1, right, 0)
    losses = (excess if p == 1 else excess * excess).mean(1)
    if weight is not None:
        losses = losses * weight.reshape(classes).index_select(0, target)
    return reduced(losses.view(target._shape), reduction, dtype)


@_loss("multilabel_margin_loss", f"{_PAIR}, int reduction=Mean")
def multilabel_margin_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    dtype, scores = _as_scores(self, target)
    if (target._shape or (1,)) != (self._shape or (1,)):
        raise RuntimeError(f"the target has size {list(target._shape)}, not {list(self._shape)}")
    labels, classes = target.reshape(scores._shape), scores._shape[1]
    in_range = ((labels >= -1) & (labels < classes)).all()
    aten._assert_async(in_range, "targets must be -1 or the number of a class")
    listed, labels = (labels < 0).cumsum(1) == 0, labels.clamp_min(0)  # a -1 ends the list
    is_wrong = aten.zeros_like(labels).scatter_add(1, labels, listed.to(dtypes.int64)) == 0
    # Each pair of a listed and a wrong class adds the gap by which the wrong score passes the
    # other less 1. In sorted order, counting says how often each value is an end of such a gap.
    wide = scores.to(dtypes.float64)
    values, order = aten.cat([wide, wide.gather(1, labels) - 1], 1).sort(stable=True)
    takes_part = aten.cat([is_wrong, listed], 1).gather(1, order)
    is_upper, is_lower = takes_part & (order < classes), takes_part & (order >= classes)
    uppers_after = is_upper.sum(1, True) - is_upper.cumsum(1)
    times = is_upper * is_lower.cumsum(1) - is_lower * uppers_after
    losses = (aten.where((times == 0) & values.isinf(), 0, values) * times).sum(1)
    return reduced(losses.view(self._shape[:-1]) / classes, reduction, dtype)


@composite(
    "cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor", out=False
)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int, eps: float) -> Any:
    if not eps >= 0:
        raise RuntimeError(f"eps must not be negative, but is {eps}")
    dtype, *operands = _widened(x1, x2)
    shape = geometry.broadcast_shapes(x1._shape, x2._shape)
    axis = geometry.wrap_dim(dim, len(shape)) - len(shape) if shape else 0

    def unit(x: Any) -> Any:
        # Only `dim` is expanded, so that all pairs of two sets need each vector's length once.
        x = x.reshape((*[1] * (len(shape) - x.ndim), *x._shape))
        x = x.expand([size if i - len(shape) == axis else -1 for i, size in enumerate(shape)])
        return x / aten.linalg_vector_norm(x, 2, [axis], True).clamp_min(eps)

    return dot_along(unit(operands[0]), unit(operands[1]), axis).to(dtype)


@composite(
    "pairwise_distance(Tensor x1, Tensor x2, float p=2.0, float eps=1e-06, bool keepdim=False)"
    " -> Tensor",
    out=False,
)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float, eps: float, keepdim: bool) -> Any:
    return aten.linalg_vector_norm(x1 - x2 + eps, p, [-1], keepdim)
