"""Normalizing activations."""

from __future__ import annotations

from collections.abc import Sequence

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor


@overridable
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Zero mean and unit variance over the trailing dimensions, then `* weight + bias`."""
    return aten.layer_norm(input, normalized_shape, weight, bias, eps)


@overridable
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Unit mean square over the trailing dimensions, then `* weight`."""
    return aten.rms_norm(input, normalized_shape, weight, eps)


@overridable
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Zero mean and unit variance within each sample's groups of channels."""
    return aten.group_norm(input, num_groups, weight, bias, eps)


@overridable
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel by the batch's statistics if `training`, else by the running ones."""
    if training and input.ndim > 1 and input.numel() == input.size(1):
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )
    statistics = (running_mean, running_var)
    return aten.batch_norm(input, weight, bias, *statistics, training, momentum, eps, False)


@overridable
def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    """Scale to a `p`-norm of one along `dim`."""
    norm = aten.linalg_vector_norm(input, p, dim, True).clamp_min(eps)
    return input / norm if out is None else aten.div(input, norm, out=out)
