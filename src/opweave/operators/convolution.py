"""Convolution in one to three dimensions, ordinary and transposed."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opweave.core import dtypes, flags, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic import sym_max, sym_min
from opweave.core.tensor import Tensor
from opweave.kernels import convolution as kernels
from opweave.kernels.elementwise import copy
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import Batch
from opweave.operators.joins import channels_last_format, strides_in
from opweave.operators.softmax import check_matches, widened

_SLIDING = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed,"
    " SymInt[] output_padding, SymInt groups"
)
# Keeps the arithmetic on positions far from overflow.
_LARGEST_STEP = 2**31 - 1


def _per_axis(name: str, values: Sequence[int], rank: int, least: int) -> Shape:
    if len(values) != rank and len(values) != 1:
        raise RuntimeError(f"expected {name} to have 1 or {rank} values, but got {list(values)}")
    for value in values:
        if value < least or known(value > _LARGEST_STEP):
            raise RuntimeError(
                f"{name} must be between {least} and {_LARGEST_STEP}, but got {list(values)}"
            )
    return tuple(values) * (rank // len(values))


class Sliding(NamedTuple):
    """The arguments that follow a convolution's tensors, with a value for each axis."""

    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    @staticmethod
    def of(rank: int, options: Sequence[Any]) -> Sliding:
        stride, padding, dilation, transposed, output_padding, groups = options
        return Sliding(
            _per_axis("stride", stride, rank, 1),
            _per_axis("padding", padding, rank, 0),
            _per_axis("dilation", dilation, rank, 1),
            transposed,
            _per_axis("output_padding", output_padding, rank, 0) if transposed else (0,) * rank,
            groups,
        )

    def spans(self, taps: Shape) -> list[int]:
        return [step * (count - 1) + 1 for step, count in zip(self.dilation, taps, strict=True)]

    def result_sizes(self, sizes: Shape, taps: Shape) -> list[int]:
        axes = zip(sizes, self.spans(taps), *self[:2], self.output_padding, strict=True)
        if self.transposed:
            return [(n - 1) * step + span - 2 * pad + extra for n, span, step, pad, extra in axes]
        return [(n + 2 * pad - span) // step + 1 for n, span, step, pad, _ in axes]


def _check_dtypes(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other._dtype is not input._dtype:
            raise RuntimeError(
                f"Input type ({input._dtype}) and {name} type ({other._dtype}) should be the same"
            )
    if input._dtype.kind in "bq":
        raise NotImplementedError(f"convolution is not implemented for {input._dtype}")


def _result_channels(given: Shape, weights: Shape, sliding: Sliding) -> int:
    groups = sliding.groups
    if groups < 1 or weights[0] < groups or weights[0] % groups != 0:
        raise RuntimeError(
            f"groups ({groups}) must be positive and divide the first dimension of the weight, "
            f"of size {list(weights)}"
        )
    wide, narrow = weights[0], weights[1] * groups
    taken, made = (wide, narrow) if sliding.transposed else (narrow, wide)
    if given[1] != taken:
        raise RuntimeError(
            f"Given groups={groups}, weight of size {list(weights)}, expected input{list(given)} "
            f"to have {taken} channels, but got {given[1]} channels instead"
        )
    return made


def _spec(shape: Shape, dtype: dtypes.dtype, *models: Tensor) -> Spec:
    """Channels come last if they do in any of the models."""
    layout = next(filter(None, map(channels_last_format, models)), None)
    return Spec(shape, dtype, strides_in(layout, shape))


@primitive(f"convolution(Tensor input, Tensor weight, Tensor? bias, {_SLIDING}) -> Tensor")
def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Spec:
    given, weights = input._shape, weight._shape
    if not 3 <= len(weights) <= 5 or len(given) != len(weights):
        raise RuntimeError(
            "expected an input and a weight that both have 3, 4 or 5 dimensions, "
            f"but their sizes are {list(given)} and {list(weights)}"
        )
    sliding = Sliding.of(len(given) - 2, options)
    channels = _result_channels(given, weights, sliding)
    _check_dtypes(input, weight, bias)
    if bias is not None and bias._shape != (channels,):
        raise RuntimeError(f"expected a bias of size [{channels}], but got {list(bias._shape)}")
    steps = zip(sliding.output_padding, sliding.stride, sliding.dilation, strict=True)
    for extra, stride, dilation in steps:
        if extra >= stride and extra >= dilation:
            raise RuntimeError(
                f"output_padding {list(sliding.output_padding)} must be smaller than either "
                f"stride {list(sliding.stride)} or dilation {list(sliding.dilation)}"
            )
    if any(size == 0 for size in given[2:] + weights[2:]):
        raise RuntimeError(
            "only the batch and the channels may be empty, "
            f"but the input has size {list(given)} and the weight {list(weights)}"
        )
    sizes = sliding.result_sizes(given[2:], weights[2:])
    if any(size < 1 for size in sizes):
        raise RuntimeError(
            f"an input of size {list(given)} with padding {list(sliding.padding)} is too small for "
            f"a kernel that spans {sliding.spans(weights[2:])}: the output size would be {sizes}"
        )
    shape = (given[0], channels, *sizes)
    geometry.check_shape(shape)
    return _spec(shape, input._dtype, input, weight)


def _widened(array: Any, wide: dtypes.dtype) -> Any:
    if array is None or array.dtype == wide.numpy:
        return array
    result = np.empty_like(array, wide.numpy)
    copy(result, array)
    return result


def _run(kernel: Any, out: Spec, arrays: Sequence[Array | None], sliding: Sliding) -> Array:
    """The narrow floats are computed in float32, and rounded once."""
    wide = dtypes.accumulator(out.dtype)
    result = Spec(out.shape, wide, out.strides).allocate()
    kernel(result, *(_widened(each, wide) for each in arrays), *sliding[:3], sliding.groups)
    return result


@convolution.kernel
def _(out: Spec, input: Array, weight: Array, bias: Array | None, *options: Any) -> Any:
    if out.dtype.kind != "f" or not input.size or not weight.size:
        return NotImplemented
    sliding = Sliding.of(input.ndim - 2, options)
    kernel = kernels.convolve_transposed if sliding.transposed else kernels.convolve
    return _run(kernel, out, (input, weight, bias), sliding)


def _padded(input: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """`input` with zeros before and after each of its last axes. Negative margins crop."""
    padded: Tensor = aten.constant_pad_nd(input, [n for pair in margins[::-1] for n in pair])
    return padded


def _as_ordinary(input: Tensor, weight: Tensor, sliding: Sliding) -> tuple[Tensor, Tensor]:
    """The operands of a convolution with no stride or padding that equals a transposed one."""
    margins, groups = [], sliding.groups
    axes = zip(sliding.spans(weight._shape[2:]), *sliding[:2], sliding.output_padding, strict=True)
    for dim, (span, stride, padding, extra) in enumerate(axes, 2):
        spaced = _padded(input.unsqueeze(-1), [(0, stride - 1)])
        input = spaced.movedim(-1, dim + 1).flatten(dim, dim + 1)
        margins.append((span - 1 - padding, span - padding - stride + extra))
    swapped = weight.unflatten(0, (groups, weight._shape[0] // groups)).transpose(1, 2)
    # Growing first lets a crop exceed the size that the input had.
    grown = _padded(input, [(sym_max(a, 0), sym_max(b, 0)) for a, b in margins])
    cropped = _padded(grown, [(sym_min(a, 0), sym_min(b, 0)) for a, b in margins])
    return cropped, swapped.flatten(0, 1).flip(list(range(2, weight.ndim)))


def _per_channel(bias: Tensor, rank: int) -> Tensor:
    return bias.reshape(*bias._shape, *(1,) * rank)


@convolution.decomposition
def _(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    rank, dtype = input.ndim - 2, input._dtype
    sliding = Sliding.of(rank, options)
    input, weight, stride, groups = widened(input), widened(weight), sliding.stride, sliding.groups
    if sliding.transposed:
        (input, weight), stride = _as_ordinary(input, weight, sliding), (1,) * rank
    else:
        input = _padded(input, [(each, each) for each in sliding.padding])
    axes = zip(sliding.spans(weight._shape[2:]), stride, sliding.dilation, strict=True)
    for dim, (span, step, dilation) in enumerate(axes, 2):
        input = aten.slice(input.unfold(dim, span, step), -1, None, None, dilation)
    batch, sizes = input._shape[0], input._shape[2 : 2 + rank]
    filters, depth = weight._shape[0], prod(weight._shape[1:])
    patches = input.flatten(2, 1 + rank).movedim(2, -1).reshape(batch, groups, depth, prod(sizes))
    product = weight.reshape(groups, filters // groups, depth).matmul(patches)
    result = product.reshape(batch, filters, *sizes)
    return (result if bias is None else result + _per_channel(bias, rank)).to(dtype)


@convolution.derivative("input", "weight", "bias")
def _(
    grad: Tensor,
    needs: Sequence[bool],
    input: Tensor,
    weight: Tensor,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
) -> Any:
    sliding = stride, padding, dilation, transposed, output_padding, groups
    return aten.convolution_backward(grad, input, weight, grad._shape[1:2], *sliding, list(needs))


@convolution.batching
def _(batch: Batch, input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if not batch.maps(weight) and not batch.maps(bias):
        result: Tensor = batch.call(input.flatten(0, 1), weight, bias, *options)
        return result
    # Each example becomes a group of its own.
    channels = batch.leading(input).transpose(0, 1).flatten(1, 2)
    filters, biases = (x if x is None else batch.leading(x).flatten(0, 1) for x in (weight, bias))
    result = aten.convolution(channels, filters, biases, *options[:-1], options[-1] * batch.size)
    return result.unflatten(1, (batch.size, result._shape[1] // batch.size)).transpose(0, 1)


convolution.multiplies("input", "weight", precision=flags.conv_precision)


@primitive(
    "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes,"
    f" {_SLIDING}, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
    expose=Expose.NOWHERE,
    out=False,
)
def convolution_backward(
    grad: Tensor, input: Tensor, weight: Tensor, bias_sizes: Shape | None, *options: Any
) -> tuple[Spec | None, ...]:
    result, needs = convolution.rule(input, weight, None, *options[:-1]), options[-1]
    check_matches("grad_output", grad, result.shape, result.dtype)
    if len(needs) != 3:
        raise RuntimeError(f"output_mask must have 3 values, but got {list(needs)}")
    specs = (
        _spec(input._shape, result.dtype, input, weight),
        _spec(weight._shape, result.dtype, weight),
        Spec(result.shape[1:2], result.dtype),
    )
    return tuple(spec if is_needed else None for spec, is_needed in zip(specs, needs, strict=True))


@convolution_backward.kernel
def _(specs: Any, grad: Array, input: Array, weight: Array, _: Any, *options: Any) -> Any:
    if dtypes.from_numpy(grad.dtype).kind != "f" or not input.size or not weight.size:
        return NotImplemented
    sliding, (of_input, of_weight, of_bias) = Sliding.of(input.ndim - 2, options[:-1]), specs
    reverse = kernels.convolve if sliding.transposed else kernels.convolve_transposed
    narrow_and_wide = (input, grad) if sliding.transposed else (grad, input)
    wide = dtypes.accumulator(dtypes.from_numpy(grad.dtype)).numpy
    return (
        of_input and _run(reverse, of_input, (grad, weight, None), sliding),
        of_weight and _run(kernels.weight_gradient, of_weight, narrow_and_wide, sliding),
        of_bias and grad.sum(tuple(range(2, grad.ndim)), wide).sum(0),
    )


def _leading_part(tensor: Tensor, shape: Shape) -> Tensor:
    for dim in range(2, len(shape)):
        if not known(tensor._shape[dim] == shape[dim]):
            tensor = tensor.narrow(dim, 0, shape[dim])
    return tensor


def _input_gradient(grad: Tensor, weight: Tensor, shape: Shape, sliding: Sliding) -> Tensor:
    reverse = sliding._replace(transposed=not sliding.transposed)
    if reverse.transposed:
        reached = reverse.result_sizes(grad._shape[2:], weight._shape[2:])
        unread = tuple(size - part for size, part in zip(shape[2:], reached, strict=True))
        reverse = reverse._replace(output_padding=unread)
    return _leading_part(aten.convolution(grad, conjugate(weight), None, *reverse), shape)


def _weight_gradient(narrow: Tensor, wide: Tensor, shape: Shape, sliding: Sliding) -> Tensor:
    """A convolution that sums over the batch, with the strided side as its filters."""
    stride, padding, dilation, _, extra, groups = sliding
    by_group = wide.unflatten(1, (groups, shape[1])).transpose(0, 2).flatten(1, 2)
    swapped = Sliding(dilation, padding, stride, False, extra, groups)
    result = aten.convolution(by_group, narrow.transpose(0, 1), None, *swapped)
    return _leading_part(result.transpose(0, 1), shape)


@convolution_backward.decomposition
def _(grad: Tensor, input: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    sliding, needs = Sliding.of(input.ndim - 2, options[:-1]), options[-1]
    narrow, wide = (conjugate(input), grad) if sliding.transposed else (grad, conjugate(input))
    return (
        _input_gradient(grad, weight, input._shape, sliding) if needs[0] else None,
        _weight_gradient(narrow, wide, weight._shape, sliding) if needs[1] else None,
        grad.sum([0, *range(2, grad.ndim)]) if needs[2] else None,
    )


convolution_backward.multiplies("grad_output", "input", "weight", precision=flags.conv_precision)


def _with_optional_batch(rank: int, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    if not 1 <= len(input._shape) - rank <= 2 or len(weight._shape) != rank + 2:
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input and a {rank + 2}D "
            f"weight, but their sizes are {list(input._shape)} and {list(weight._shape)}"
        )
    is_batched = len(input._shape) == rank + 2
    images = input if is_batched else input.unsqueeze(0)
    result: Tensor = aten.convolution.default(images, weight, *rest)
    return result if is_batched else result.squeeze(0)


def _named_padding(
    name: str, input: Tensor, taps: Shape, stride: Shape, dilation: Shape
) -> tuple[Tensor, Shape]:
    """The padding that "valid" or "same" stands for. An odd remainder is added to the input."""
    if name == "valid":
        return input, (0,)
    if name != "same":
        raise RuntimeError(f"padding must be 'same' or 'valid', but got {name!r}")
    if any(step != 1 for step in stride):
        raise RuntimeError(f"padding='same' needs a stride of 1, but got {list(stride)}")
    steps = _per_axis("dilation", dilation, len(taps), 1)
    totals = [step * (count - 1) for step, count in zip(steps, taps, strict=True)]
    if any(total % 2 != 0 for total in totals):
        input = _padded(input, [(0, total % 2) for total in totals])
    return input, tuple(total // 2 for total in totals)


def _declare_for(rank: int) -> None:
    ones, zeros = [1] * rank, [0] * rank
    operands = f"Tensor input, Tensor weight, Tensor? bias=None, SymInt[{rank}] stride={ones}"
    padding, dilation = f"SymInt[{rank}] padding={zeros}", f"SymInt[{rank}] dilation={ones}"

    @composite(
        f"conv{rank}d({operands}, {padding}, {dilation}, SymInt groups=1) -> Tensor",
        f'conv{rank}d.padding({operands}, str padding="valid", {dilation}, SymInt groups=1)'
        " -> Tensor",
        out=False,
    )
    def _(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        stride, padding, dilation, groups = options
        if isinstance(padding, str):
            input, padding = _named_padding(padding, input, weight._shape[2:], stride, dilation)
        sliding = stride, padding, dilation, False, zeros, groups
        return _with_optional_batch(rank, input, weight, bias, *sliding)

    @composite(
        f"conv_transpose{rank}d{'.input' if rank > 1 else ''}({operands}, {padding},"
        f" SymInt[{rank}] output_padding={zeros}, SymInt groups=1, {dilation}) -> Tensor",
        out=False,
    )
    def _(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
        stride, padding, output_padding, groups, dilation = options
        sliding = stride, padding, dilation, True, output_padding, groups
        return _with_optional_batch(rank, input, weight, bias, *sliding)


for _rank in (1, 2, 3):
    _declare_for(_rank)
