"""Group normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import channel_norms as kernels
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import Batch
from opweave.operators.softmax import check_matches, widened
from opweave.operators.spatial import channels
from opweave.operators.spatial.channels import parameter_dtype, rescaled
from opweave.operators.spatial.layout import into_channels, out_of_channels, spec_like


def _check_sizes(input: Tensor, samples: int, count: int, length: int, groups: int) -> None:
    shape = input._shape
    if (*shape[:2], prod(shape[2:])) != (samples, count, length):
        raise RuntimeError(f"N={samples}, C={count}, HxW={length} do not describe {list(shape)}")
    if groups <= 0 or count % groups != 0:
        raise RuntimeError(f"the {count} channels must be divisible by num_groups={groups}")


def _grouped(tensor: Tensor, samples: int, count: int, length: int, groups: int) -> Tensor:
    return tensor.reshape(samples, groups, count // groups * length)


@primitive(
    "native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW,"
    " int group, float eps) -> (Tensor, Tensor, Tensor)"
)
def native_group_norm(input: Tensor, weight: Any, bias: Any, *rest: Any) -> tuple[Spec, ...]:
    dtype = parameter_dtype(input, weight=weight, bias=bias)
    _check_sizes(input, *rest[:4])
    moments = Spec((rest[0], rest[3]), dtype)
    return spec_like(input, input._shape), moments, moments


@native_group_norm.kernel
def _(out: Any, input: Array, weight: Any, bias: Any, *rest: Any) -> Any:
    return kernels.group_norm(input, weight, bias, rest[3], rest[4], out[0].strides is not None)


@native_group_norm.decomposition
def _(input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    dtype = parameter_dtype(input, weight=weight, bias=bias)
    unit, mean, scale, _ = channels.standardised(_grouped(input, *rest[:4]), (2,), rest[4])
    out = rescaled(unit.reshape(input._shape), weight, bias).to(input._dtype)
    return out, mean.squeeze(2).to(dtype), scale.squeeze(2).to(dtype)


@native_group_norm.derivative("input", "weight", "bias")
def _(
    given_grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    input: Tensor,
    weight: Tensor | None,
    group: int,
    result1: Tensor,
    result2: Tensor,
) -> Any:
    sizes = (*input._shape[:2], prod(input._shape[2:]), group)
    grad, of_mean, of_scale = given_grads
    grad = input.new_zeros(input._shape) if grad is None else grad
    saved = (result1.detach(), result2.detach(), weight)
    of_input, *others = aten.native_group_norm_backward(grad, input, *saved, *sizes, needs)
    if needs[0] and (of_mean is not None or of_scale is not None):
        rows = _grouped(input, *sizes)
        extra = rows.new_zeros(rows._shape)
        if of_mean is not None:
            extra = extra + of_mean.unsqueeze(2)
        if of_scale is not None:
            extra = extra - (of_scale * result2**3).unsqueeze(2) * (rows - result1.unsqueeze(2))
        of_input = of_input + (extra / rows._shape[2]).reshape(input._shape)
    return of_input, *others


@native_group_norm.batching
def _(batch: Batch, *args: Any) -> Any:
    if not batch.size:
        return NotImplemented
    samples, count, length, groups, eps = args[3:]
    tensors = [into_channels(batch, each) for each in args[:3]]
    results = batch.op(*tensors, samples, count * batch.size, length, groups * batch.size, eps)
    return tuple(out_of_channels(batch, each) for each in results)


@primitive(
    "native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd,"
    " Tensor? weight, SymInt N, SymInt C, SymInt HxW, int group, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)",
    expose=Expose.NOWHERE,
)
def backward(
    grad: Tensor, input: Tensor, mean: Tensor, scale: Tensor, weight: Any, *rest: Any
) -> Any:
    dtype = parameter_dtype(input, weight=weight)
    if weight is None and mean._dtype is dtypes.accumulator(dtype):
        dtype = mean._dtype
    _check_sizes(input, *rest[:4])
    check_matches("mean", mean, (rest[0], rest[3]), dtype)
    check_matches("rstd", scale, (rest[0], rest[3]), dtype)
    return channels.gradient_specs(grad, input, dtype, rest[4])


@backward.kernel
def _(out: Any, grad: Array, input: Array, mean: Array, scale: Array, weight: Any, *_: Any) -> Any:
    channels_last = input.strides[1] == input.itemsize and input.ndim > 3
    return kernels.group_norm_backward(grad, input, weight, mean, scale, channels_last)


@backward.decomposition
def _(grad: Tensor, input: Tensor, mean: Tensor, scale: Tensor, weight: Any, *rest: Any) -> Any:
    weighted = _grouped(rescaled(widened(grad), weight, None), *rest[:4])
    of_input, unit = channels.through_standardising(
        weighted, _grouped(input, *rest[:4]), (2,), scale.unsqueeze(2)
    )
    specs, shape = backward.rule(grad, input, mean, scale, weight, *rest), input._shape
    return channels.composed_gradients(specs, of_input.reshape(shape), grad, unit.reshape(shape))


@composite(
    "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None,"
    " float eps=1e-05, bool cudnn_enabled=True) -> Tensor",
    out=False,
)
def group_norm(input: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    shape = input._shape
    if len(shape) < 2:
        raise RuntimeError(f"expected an input with channels, but got size {list(shape)}")
    sizes = (*shape[:2], prod(shape[2:]), groups)
    return aten.native_group_norm.default(input, weight, bias, *sizes, eps)[0]
