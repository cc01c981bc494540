"""The loss of connectionist temporal classification."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels.ctc import alignments
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.losses import MEAN, reduced
from opweave.operators.softmax import check_floating, widened

_ARGUMENTS = "Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths"
_OPTIONS = "int blank=0, int reduction=Mean, bool zero_infinity=False"


@primitive(
    f"_ctc_alignments({_ARGUMENTS}, int blank, bool with_shares) -> (Tensor, Tensor)",
    expose=Expose.NOWHERE,
    out=False,
)
def _ctc_alignments(
    scores: Tensor, targets: Tensor, steps: Shape, counts: Shape, blank: int, with_shares: bool
) -> tuple[Spec, Spec]:
    """Each sample's loss and, `with_shares`, the chance of each class at each step."""
    check_floating(scores._dtype)
    if scores.ndim != 3 or scores.numel() == 0:
        raise RuntimeError(f"log_probs must be (steps, batch, classes), not {list(scores._shape)}")
    longest, samples, classes = scores._shape
    if not 0 <= blank < classes:
        raise RuntimeError(f"blank={blank} must be one of the {classes} classes")
    if len(steps) != samples or len(counts) != samples:
        raise RuntimeError(f"input_lengths and target_lengths must each have {samples} elements")
    if min(*steps, *counts) < 0 or max(steps) > longest:
        raise RuntimeError(
            f"lengths can't be negative or exceed {longest} steps: {steps}, {counts}"
        )
    shape = targets._shape
    is_padded = len(shape) == 2 and shape[0] == samples and shape[1] >= max(counts)
    if not is_padded and shape != (sum(counts),):
        raise RuntimeError(f"targets of size {list(shape)} can't have the lengths {list(counts)}")
    kept = scores._shape if with_shares else (0,)
    return Spec((samples,), scores._dtype), Spec(kept, scores._dtype)


@_ctc_alignments.kernel
def _(out: Any, scores: Array, targets: Array, *rest: Any) -> Any:
    steps, counts, blank, with_shares = rest
    labels = np.full((len(counts), 2 * max(counts) + 1), blank, np.int64)
    used = np.arange(max(counts)) < np.array(counts)[:, None]
    labels[:, 1::2][used] = targets if targets.ndim == 1 else targets[:, : max(counts)][used]
    lengths = np.array([(n, 2 * m + 1) for n, m in zip(steps, counts, strict=True)], np.int64)
    return alignments(scores, labels, lengths, with_shares=with_shares)


@_ctc_alignments.derivative("log_probs")
def _(
    given_grads: Any,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Shape,
    target_lengths: Shape,
    blank: int,
    with_shares: bool,
) -> Any:
    if with_shares:
        raise NotImplementedError("ctc_loss has no second derivative")
    shares = aten._ctc_alignments(log_probs, targets, input_lengths, target_lengths, blank, True)[1]
    return shares * -given_grads[0].unsqueeze(1)


def _listed(lengths: Any) -> Any:
    if not isinstance(lengths, Tensor):
        return lengths
    if lengths._dtype.kind not in "iu":
        raise RuntimeError(f"lengths must be integers, not {lengths._dtype}")
    return lengths.flatten().tolist()


@composite(
    f"ctc_loss.IntList({_ARGUMENTS}, {_OPTIONS}) -> Tensor",
    f"ctc_loss.Tensor({_ARGUMENTS.replace('int[]', 'Tensor')}, {_OPTIONS}) -> Tensor",
    out=False,
)
def ctc_loss(log_probs: Tensor, targets: Tensor, steps: Any, counts: Any, *options: Any) -> Tensor:
    blank, reduction, zero_infinity = options
    is_batch, counts = log_probs.ndim != 2, _listed(counts)
    scores = widened(log_probs if is_batch else log_probs.unsqueeze(1))
    targets = targets.to(dtypes.int64)
    if not is_batch and targets.ndim == 1:
        targets = targets.unsqueeze(0)
    losses = aten._ctc_alignments(scores, targets, _listed(steps), counts, blank, False)[0]
    if zero_infinity:
        losses = losses.masked_fill(losses == inf, 0)
    if reduction == MEAN:
        losses = losses / losses.new_tensor(counts).clamp_min(1)
    return reduced(losses if is_batch else losses.squeeze(0), reduction, log_probs._dtype)
