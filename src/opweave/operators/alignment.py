"""Connectionist temporal classification: the loss over all alignments of a sequence."""

from __future__ import annotations

import math
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.operators.creation import tensor
from opweave.operators.declare import Expose, composite
from opweave.operators.losses import MEAN, reduced

# Stands for log(0), whose differences would make the gradients NaN.
_IMPOSSIBLE = -1e30
_SEQUENCES = "Tensor log_probs, Tensor targets"
_OPTIONS = "int blank=0, int reduction=Mean, bool zero_infinity=False"


def _padded(targets: Tensor, lengths: Tensor, blank: int, longest: int) -> Tensor:
    """One row for each target, with blanks after its end."""
    positions = aten.arange(longest, device=targets.device)
    unused = positions >= lengths.unsqueeze(1)
    if targets.ndim == 1:
        starts = lengths.cumsum(0) - lengths
        targets = targets[(starts.unsqueeze(1) + positions).masked_fill(unused, 0)]
    return targets[:, :longest].long().masked_fill(unused, blank)


def _log_likelihoods(
    log_probs: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    # The states are the labels with a blank before, between and after them.
    states = aten.stack([aten.full_like(labels, blank), labels], 2).flatten(1)
    states = aten.pad(states, (0, 1), "constant", blank)
    count = states.size(1)
    cannot_skip = states == aten.pad(states, (2, 0), "constant", blank)[:, :count]
    paths = aten.pad(log_probs.new_zeros(len(states), 1), (0, count - 1), "constant", _IMPOSSIBLE)
    emissions = log_probs.gather(2, states.expand(len(log_probs), -1, -1)).clamp_min(_IMPOSSIBLE)
    for time, emitted in enumerate(emissions.unbind()):
        earlier = aten.pad(paths, (2, 0), "constant", _IMPOSSIBLE)
        skipping = earlier[:, :count].masked_fill(cannot_skip, _IMPOSSIBLE)
        arriving = aten.stack([paths, earlier[:, 1:-1], skipping]).logsumexp(0)
        paths = aten.where((time < frames).unsqueeze(1), arriving + emitted, paths)
    ends = aten.stack([2 * lengths, 2 * lengths + 1], 1)
    return aten.pad(paths, (1, 0), "constant", _IMPOSSIBLE).gather(1, ends).logsumexp(1)


@composite(
    f"ctc_loss.IntList({_SEQUENCES}, int[] input_lengths, int[] target_lengths, {_OPTIONS})"
    " -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: tuple[int, ...],
    target_lengths: tuple[int, ...],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    batched = log_probs.ndim == 3
    log_probs = log_probs if batched else log_probs.unsqueeze(1)
    longest = max(target_lengths, default=0)
    if not (
        log_probs.ndim == 3
        and log_probs.size(1) == len(input_lengths) == len(target_lengths)
        and all(0 <= length <= len(log_probs) for length in input_lengths)
        and all(length >= 0 for length in target_lengths)
        and targets.size(-1) >= (sum(target_lengths) if targets.ndim == 1 else longest)
    ):
        raise RuntimeError(
            f"the lengths {input_lengths} and {target_lengths} do not fit log_probs of "
            f"{log_probs.shape} and targets of {targets.shape}"
        )
    frames, lengths = (
        tensor(each, dtype=dtypes.int64, device=log_probs.device)
        for each in (input_lengths, target_lengths)
    )
    labels = _padded(targets, lengths, blank, longest)
    losses = -_log_likelihoods(log_probs, labels, frames, lengths, blank)
    losses = losses.masked_fill(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else math.inf)
    if reduction == MEAN:
        losses = losses / lengths.clamp_min(1)
    return reduced(losses if batched else losses.squeeze(0), reduction)


@composite(
    f"ctc_loss.Tensor({_SEQUENCES}, Tensor input_lengths, Tensor target_lengths, {_OPTIONS})"
    " -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def ctc_loss_of_tensors(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, *options: Any
) -> Tensor:
    lengths = (each.reshape(-1).tolist() for each in (input_lengths, target_lengths))
    return aten.ctc_loss(log_probs, targets, *lengths, *options)
