"""Looking up rows of a table."""

from __future__ import annotations

import warnings

from opweave.autograd import no_grad
from opweave.core import dtypes
from opweave.core.dispatch import public
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor

_BAG_MODES = ("sum", "mean", "max")
one_hot = public.function("one_hot")


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if not -rows <= padding_idx < rows:
        raise AssertionError(f"padding_idx {padding_idx} must be within num_embeddings ({rows})")
    return padding_idx % rows


def _limit_norms(weight: Tensor, input: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:
        with no_grad():
            aten.embedding_renorm_(weight.detach(), input, max_norm, norm_type)


@overridable
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at `input`. With `max_norm`, those rows are first shrunk in place."""
    row = -1 if padding_idx is None else padding_row(padding_idx, weight.size(0))
    _limit_norms(weight, input, max_norm, norm_type)
    return aten.embedding(weight, input, row, scale_grad_by_freq, sparse)


@overridable
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum, mean or max of each bag: a row of a 2-D `input`, or a run from each offset."""
    if weight.dtype is dtypes.int64 and input.is_floating_point():
        warnings.warn(
            "embedding_bag takes (input, weight): the reverse is deprecated", stacklevel=3
        )
        input, weight = weight, input
    if mode not in _BAG_MODES or (mode == "max" and (scale_grad_by_freq or sparse)):
        raise ValueError(
            f"mode must be one of {_BAG_MODES}, and not 'max' with scale_grad_by_freq or sparse; "
            f"got {mode!r}"
        )
    if weight.ndim != 2:
        raise ValueError(f"weight has to be a 2D Tensor, not {weight.ndim}D")
    if per_sample_weights is not None:
        if per_sample_weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights of {per_sample_weights.shape} don't fit input of {input.shape}"
            )
        if mode != "sum":
            raise NotImplementedError(f"per_sample_weights need mode='sum', not {mode!r}")
        per_sample_weights = per_sample_weights.reshape(-1)
    if input.ndim == 2 and offsets is None:
        bags = aten.arange(input.size(0), dtype=input.dtype, device=input.device)
        input, offsets, include_last_offset = input.reshape(-1), bags * input.size(1), False
    elif input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ValueError(
            f"expected 2D input without offsets or 1D input with 1D offsets, not {input.ndim}D "
            f"input {'without' if offsets is None else f'with {offsets.ndim}D'} offsets"
        )
    _limit_norms(weight, input, max_norm, norm_type)
    options = (_BAG_MODES.index(mode), sparse, per_sample_weights, include_last_offset)
    return aten.embedding_bag(weight, input, offsets, scale_grad_by_freq, *options, padding_idx)[0]
