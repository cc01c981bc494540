"""Folding batch normalization into the layer before it, for inference."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from opweave.core.tensor import Tensor
from opweave.nn.parameter import Parameter

__all__ = [
    "fuse_conv_bn_eval",
    "fuse_conv_bn_weights",
    "fuse_linear_bn_eval",
    "fuse_linear_bn_weights",
]


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of a convolution that also normalizes."""
    scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
    bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    ones = [1] * (conv_w.ndim - 2)
    if transpose:  # the weight's sizes begin (inputs, outputs of a group)
        by_group = scale.reshape(-1, 1, conv_w.shape[1], *ones)
        weight = (conv_w.unflatten(0, (len(by_group), -1)) * by_group).flatten(0, 1)
    else:
        weight = conv_w * scale.reshape(-1, 1, *ones)
    bias_dtype = (conv_w if conv_b is None else conv_b).dtype
    return (
        Parameter(weight.to(conv_w.dtype), conv_w.requires_grad),
        Parameter(bias.to(bias_dtype), conv_b is not None and conv_b.requires_grad),
    )


def fuse_linear_bn_weights(
    linear_w: Tensor,
    linear_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of a linear layer that also normalizes."""
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def _fuse(layer: Any, bn: Any, fold: Callable[..., tuple[Parameter, Parameter]]) -> Any:
    if layer.training or bn.training:
        raise AssertionError("both modules must be in eval mode to be fused")
    if bn.running_mean is None or bn.running_var is None:
        raise AssertionError("batch normalization without running statistics can't be fused")
    fused = copy.deepcopy(layer)
    statistics = (bn.running_mean, bn.running_var, bn.eps)
    fused.weight, fused.bias = fold(layer.weight, layer.bias, *statistics, bn.weight, bn.bias)
    return fused


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """A copy of `conv` that computes `bn(conv(x))`."""
    return _fuse(conv, bn, partial(fuse_conv_bn_weights, transpose=transpose))


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    """A copy of `linear` that computes `bn(linear(x))`."""
    if bn.num_features not in (1, linear.out_features):
        raise AssertionError(f"{linear.out_features} outputs don't fit {bn.num_features} features")
    return _fuse(linear, bn, fuse_linear_bn_weights)
