"""Normalizing activations."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from opweave.core import dtypes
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


def _check_spread(input: Tensor, pooled: Sequence[int]) -> None:
    if input.ndim > 1 and prod(pooled) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )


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
    if training:
        _check_spread(input, input.shape[:1] + input.shape[2:])
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be positive, or zero outside training, but got {eps}")
    statistics = (running_mean, running_var)
    return aten.batch_norm(input, weight, bias, *statistics, training, momentum, eps, False)


@overridable
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each sample by its own statistics, or else by the running ones."""
    if use_input_stats:
        _check_spread(input, input.shape[2:])
    tensors = (weight, bias, running_mean, running_var)
    return aten.instance_norm(input, *tensors, use_input_stats, momentum, eps, False)


def in_range(input: Tensor) -> Tensor:
    """float16 as float32: its squares overflow from 256, and an `eps` rounds to zero."""
    return input.float() if input.dtype is dtypes.float16 else input


@overridable
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by `(k + alpha * mean square) ** beta`, over `size` neighbouring channels."""
    if input.ndim < 3:
        raise ValueError(f"expected an input of 3 or more dimensions, but got {input.ndim}")
    if input.numel() == 0:
        return input
    wide = in_range(input)
    squares = (wide * wide).flatten(2).transpose(1, 2)
    # The positions go in the batch, the one axis that a pool lets be empty in an exported graph.
    rows = aten.avg_pool1d(squares.flatten(0, 1).unsqueeze(1), size, 1, size // 2)
    means = rows[..., : input.size(1)].reshape(squares.shape)
    result = wide / (means.transpose(1, 2).reshape(input.shape) * alpha + k).pow(beta)
    return result if wide is input else result.to(input.dtype)


@overridable
def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    """Scale to a `p`-norm of one along `dim`."""
    wide = in_range(input)
    norm = aten.linalg_vector_norm(wide, p, dim, True).clamp_min(eps)
    if out is not None:
        return aten.div(wide, norm, out=out)
    return wide / norm if wide is input else (wide / norm).to(input.dtype)
