"""Batch normalisation. The primitives are pure: a composite writes the running statistics."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import channel_norms as kernels
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import Batch
from opweave.operators.softmax import widened
from opweave.operators.spatial import channels
from opweave.operators.spatial.channels import across, other_dims, parameter_dtype, rescaled
from opweave.operators.spatial.layout import into_channels, out_of_channels, spec_like

Optional = Tensor | None


def _as_channels(batch: Batch, input: Tensor, *args: Any) -> Any:
    if not batch.size:
        return NotImplemented
    folded = [into_channels(batch, x) if isinstance(x, Tensor) else x for x in (input, *args)]
    return tuple(out_of_channels(batch, each) for each in batch.op.call(folded))


def _count(input: Tensor) -> int:
    return input._shape[0] * prod(input._shape[2:])


@primitive(
    "_batch_norm_by_batch(Tensor input, Tensor? weight, Tensor? bias, float eps)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    expose=Expose.NOWHERE,
    out=False,
)
def by_batch(input: Tensor, weight: Optional, bias: Optional, eps: float) -> tuple[Spec, ...]:
    """The result, and the batch's mean, inverse deviation and variance."""
    parameter_dtype(input, weight=weight, bias=bias)
    if input.numel() == 0:
        raise RuntimeError(f"the input needs at least one element, but has size {input.shape}")
    moments = Spec(input._shape[1:2], dtypes.accumulator(input._dtype))
    return spec_like(input, input._shape), moments, moments, moments


@by_batch.kernel
def _(out: Any, input: Array, weight: Any, bias: Any, eps: float) -> Any:
    return kernels.batch_norm(input, weight, bias, eps, out[0].strides is not None)


@by_batch.decomposition
def _(input: Tensor, weight: Optional, bias: Optional, eps: float) -> Any:
    unit, *moments = channels.standardised(input, other_dims(input), eps)
    return rescaled(unit, weight, bias).to(input._dtype), *(x.detach().flatten() for x in moments)


@by_batch.derivative("input", "weight", "bias")
def _(
    grad: Tensor,
    needs: Sequence[bool],
    input: Tensor,
    weight: Optional,
    eps: float,
    result1: Tensor,
    result2: Tensor,
) -> Any:
    return aten.native_batch_norm_backward(
        grad, input, weight, None, None, result1, result2, True, eps, needs
    )


by_batch.batching(_as_channels)


@primitive(
    "_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias,"
    " Tensor running_mean, Tensor running_var, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor)"
)
def by_statistics(
    input: Tensor, weight: Optional, bias: Optional, mean: Tensor, variance: Tensor, *_: float
) -> tuple[Spec, ...]:
    dtype = parameter_dtype(
        input, weight=weight, bias=bias, running_mean=mean, running_var=variance
    )
    nothing = Spec((0,), dtype)
    return spec_like(input, input._shape), nothing, nothing


@by_statistics.kernel
def _(
    out: Any, x: Array, weight: Any, bias: Any, mean: Array, variance: Array, _: float, eps: float
) -> Any:
    result = kernels.frozen_norm(x, weight, bias, mean, variance, eps, out[0].strides is not None)
    return result, np.empty(0, mean.dtype), np.empty(0, mean.dtype)


@by_statistics.decomposition
def _(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float
) -> Any:
    # In the kernel's order, so that both overflow for the same values.
    deviation = (across(variance, x) + eps).sqrt()
    scale = deviation.reciprocal() if weight is None else across(weight, x) / deviation
    scaled = (widened(x) - across(mean, x)) * scale
    return rescaled(scaled, None, bias).to(x._dtype), mean.new_empty(0), mean.new_empty(0)


@by_statistics.derivative("input", "weight", "bias", "running_mean", "running_var")
def _(
    grad: Tensor,
    needs: Sequence[bool],
    input: Tensor,
    weight: Optional,
    running_mean: Tensor,
    running_var: Tensor,
    eps: float,
) -> Any:
    if any(needs[3:]):
        raise RuntimeError("batch_norm is not differentiable in running_mean and running_var")
    gradients = aten.native_batch_norm_backward(
        grad, input, weight, running_mean, running_var, None, None, False, eps, needs[:3]
    )
    return *gradients, None, None


by_statistics.batching(_as_channels)


@primitive(
    "native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight,"
    " Tensor? running_mean, Tensor? running_var, Tensor? save_mean, Tensor? save_invstd,"
    " bool train, float eps, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
    expose=Expose.NOWHERE,
)
def backward(grad: Tensor, input: Tensor, weight: Optional, *rest: Any) -> Any:
    *moments, train, _, mask = rest
    mean, spread = moments[2:] if train else moments[:2]
    if mean is None or spread is None:
        raise RuntimeError(f"the {'saved' if train else 'running'} statistics are needed")
    dtype = parameter_dtype(input, mean=mean, spread=spread)
    if weight is not None:
        dtype = parameter_dtype(input, weight=weight, running_var=None if train else spread)
    return channels.gradient_specs(grad, input, dtype, mask)


@backward.kernel
def _(out: Any, grad: Array, input: Array, weight: Any, *rest: Any) -> Any:
    mean, variance, saved_mean, scale, train, eps, _ = rest
    channels_last = input.strides[1] == input.itemsize and input.ndim > 3
    if not (train or out[1] or out[2]):
        return (
            kernels.frozen_norm(grad, weight, None, None, variance, eps, channels_last),
            None,
            None,
        )
    if not train:
        saved_mean, scale = mean, kernels.inverse_deviation(variance, eps)
    return kernels.batch_norm_backward(grad, input, weight, saved_mean, scale, train, channels_last)


@backward.decomposition
def _(grad: Tensor, input: Tensor, weight: Optional, *rest: Any) -> Any:
    mean, variance, _, saved, train, eps, _ = rest
    weighted = rescaled(widened(grad), weight, None)
    if train:
        of_input, unit = channels.through_standardising(
            weighted, input, other_dims(input), across(saved, input)
        )
    else:
        scale = (across(variance, input) + eps).rsqrt()
        of_input, unit = weighted * scale, (input - across(mean, input)) * scale
    specs = backward.rule(grad, input, weight, *rest)
    return channels.composed_gradients(specs, of_input, grad, unit)


def blend_into(running: Tensor, value: Tensor, momentum: float) -> None:
    """Move a running statistic towards that of a batch."""
    if running.requires_grad:
        running = running.detach()
    running.copy_(widened(running).lerp(value, momentum))


def _training(input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: float) -> Any:
    momentum, eps = rest
    dtype = parameter_dtype(
        input, weight=weight, bias=bias, running_mean=mean, running_var=variance
    )
    out, centre, scale, spread = aten._batch_norm_by_batch.default(input, weight, bias, eps)
    if mean is not None:
        count = _count(input)
        blend_into(mean, centre, momentum)
        blend_into(variance, spread * count / (count - 1), momentum)
    return out, centre.to(dtype), scale.to(dtype)


@composite(
    "_native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean,"
    " Tensor(b!) running_var, bool training, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    out=False,
)
def _native_batch_norm_legit(*args: Any) -> Any:
    *tensors, training, momentum, eps = args
    normalise: Any = _training if training else aten._native_batch_norm_legit_no_training.default
    return normalise(*tensors, momentum, eps)


@composite(
    "native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean,"
    " Tensor? running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
    out="out(out, save_mean, save_invstd)",
)
def native_batch_norm(*args: Any) -> Any:
    mean, variance, training = args[3:6]
    if not training and (mean is None or variance is None):
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must be given together, or not at all")
    return _native_batch_norm_legit.body(*args)


@composite(
    "_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training,"
    " float momentum, float eps) -> (Tensor, Tensor, Tensor)",
    out=False,
)
def without_statistics(input: Tensor, weight: Optional, bias: Optional, *rest: Any) -> Any:
    return native_batch_norm.body(input, weight, bias, None, None, *rest)


@composite(
    "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean,"
    " Tensor? running_var, bool training, float momentum, float eps, bool cudnn_enabled) -> Tensor",
    out=False,
)
def batch_norm(input: Tensor, weight: Optional, bias: Optional, *rest: Any) -> Any:
    if input.numel() == 0:
        # The parameters take part only so that they get gradients, of zero.
        terms = (each.sum() for each in (weight, bias) if each is not None)
        return sum(terms, input.clone())
    return native_batch_norm.body(input, weight, bias, *rest[:-1])[0]


@composite(
    "instance_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean,"
    " Tensor? running_var, bool use_input_stats, float momentum, float eps, bool cudnn_enabled)"
    " -> Tensor",
    out=False,
)
def instance_norm(input: Tensor, weight: Optional, bias: Optional, *rest: Any) -> Any:
    mean, variance, use_input_stats, momentum, eps, _ = rest
    if not use_input_stats:
        return batch_norm.body(input, weight, bias, *rest)
    parameter_dtype(input, weight=weight, bias=bias, running_mean=mean, running_var=variance)
    out = aten.group_norm.default(input, int(input._shape[1]) or 1, weight, bias, eps)
    if (mean is not None or variance is not None) and input.numel() != 0:
        planes = widened(input.detach()).reshape(*input._shape[:2], -1)
        for running, value in zip((variance, mean), aten.var_mean(planes, 2), strict=True):
            if running is not None:
                blend_into(running, value.mean(0), momentum)
    return out
