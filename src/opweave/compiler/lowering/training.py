"""What only training needs: the loss, batch norm, and the gradients of norms and lookups."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from opweave.compiler import loops
from opweave.compiler.ir import Launch, Loop, Ref
from opweave.compiler.lowering.rules import Prelude, Rule, constant, zeros
from opweave.compiler.lowering.spatial import normalised
from opweave.core import dtypes
from opweave.kernels import channel_norms, cross_entropy
from opweave.kernels.fused import Apply
from opweave.kernels.norms import norm_backward_kernel
from opweave.native import Value, fma


def _cross_entropy_call(
    before: Prelude, family: Any, logits: Ref, target: Ref, *options: Any
) -> tuple[Any, list[Any]]:
    """A kernel of `family`, and its arguments up to the losses."""
    weight, reduction, ignored = options
    arguments = [
        before.contiguous(logits).viewed(target.numel, logits.shape[-1]),
        before.reshaped(target, target.numel),
        *([] if weight is None else [weight]),
        cross_entropy.row_reduction(reduction, len(logits.shape)),
        ignored,
    ]
    return family(logits.dtype.numpy, target.dtype.numpy, weight is not None), arguments


def _cross_entropy(before: Prelude, out: Any, *args: Any) -> Launch:
    kernel, arguments = _cross_entropy_call(before, cross_entropy.cross_entropy_kernel, *args)
    arguments += [each.viewed(each.numel) for each in out]
    return Launch("cross_entropy", kernel, arguments, list(out))


def _cross_entropy_backward(before: Prelude, out: Ref, grad: Ref, *args: Any) -> Launch:
    family = cross_entropy.cross_entropy_backward_kernel
    kernel, arguments = _cross_entropy_call(before, family, *args[:-1])
    arguments += [before.reshaped(grad, grad.numel), out.viewed(*arguments[0].shape)]
    return Launch("cross_entropy backward", kernel, arguments, [out])


def _norm_backward(
    before: Prelude, out: Any, grad: Ref, x: Ref, shape: Any, means: Any, scales: Ref, *rest: Any
) -> Launch:
    weight, name = rest[0], "rms_norm" if means is None else "layer_norm"
    totals = next((each.dtype for each in out[1:] if each), dtypes.accumulator(x.dtype))
    spares = Ref.fresh(x.dtype, x.shape), Ref.fresh(totals, shape), Ref.fresh(totals, shape)
    results = [wanted or spare for wanted, spare in zip((*out, None), spares, strict=False)]
    kinds = x.dtype.numpy, weight and weight.dtype.numpy, scales.dtype.numpy, totals.numpy
    operands = [before.contiguous(a) for a in (grad, x, means or scales, scales, weight) if a]
    arguments = [scales.numel, prod(shape), *results, *operands]
    kernel = norm_backward_kernel(*kinds, means is not None)
    return Launch(f"{name} backward", kernel, arguments, results)


def _rms_norm_backward(before: Prelude, out: Any, *args: Any) -> Launch:
    return _norm_backward(before, out, *args[:3], None, *args[3:])


def _channel_sums(before: Prelude, centres: Ref, *data: Ref) -> tuple[Ref, Ref]:
    """What `sums_kernel` gives for an input and perhaps a gradient, and the centres as it takes."""
    (samples, channels, *_), x = data[0].shape, data[0]
    rows = (0, *range(2, len(x.shape)), 1)
    if interleaved := x.permuted(rows).is_contiguous:
        shape, parts = (
            (1, x.numel // channels, channels),
            channel_norms.count_parts(1, x.numel),
        )
        data = tuple(each.permuted(rows) for each in data)
    else:
        shape, parts = (samples, channels, prod(x.shape[2:])), 1
    arrays = [before.contiguous(each).viewed(*shape) for each in data]
    wide = Ref.fresh(dtypes.float64, (channels,))
    sums = Ref.fresh(dtypes.float64, (shape[0], parts, 2, channels))
    kernel = channel_norms.sums_kernel(x.dtype.numpy, interleaved, len(data) == 2)
    before.append(loops.copy_loop(wide, centres))
    before.append(
        Launch("channel sums", kernel, [*arrays, wide.viewed(1, 1, channels), sums], [sums])
    )
    return sums, wide


def _input_gradient(x: Value, grad: Value, *terms: Value) -> Value:
    return fma(grad, terms[3], normalised(x, *terms[:3]))


def _by_channel(name: str, formula: Any, out: Ref, terms: Ref, *data: Ref) -> Loop:
    """The second sweep of batch norm is a formula, so that an activation can join it."""
    _, count, channels = terms.shape
    row = terms.viewed(channels, *[1] * (len(out.shape) - 2))
    operands = [*data, *(row.moved(each * channels) for each in range(count))]
    computes = (terms.dtype.numpy,) * len(operands)
    return Loop(name, out, Apply(formula, (), computes, out.dtype.numpy), operands)


def _ones(dtype: dtypes.dtype, count: int) -> Ref:
    return constant(np.ones(count, dtype.numpy))


def _batch_norm(before: Prelude, out: Any, x: Ref, weight: Any, bias: Any, eps: float) -> Loop:
    channels, given = x.shape[1], (weight or bias or x).dtype
    # Sums relative to an element of the channel do not cancel.
    sums, centres = _channel_sums(before, x._replace(shape=(channels,), strides=x.strides[1:2]), x)
    terms = Ref.fresh(dtypes.accumulator(x.dtype), (1, 3, channels))
    affine = weight or _ones(given, channels), bias or zeros(given, channels)
    arguments = [terms, sums, centres, *affine, x.numel // channels, float(eps), *out[1:]]
    kernel = channel_norms.batch_terms_kernel(x.dtype.numpy, given.numpy)
    before.append(Launch("batch moments", kernel, arguments, [terms, *out[1:]]))
    return _by_channel("batch_norm", normalised, out[0], terms, x)


def _batch_norm_backward(
    before: Prelude, out: Any, grad: Ref, x: Ref, weight: Ref | None, *rest: Any
) -> Loop | None:
    (*_, means, scales, from_batch, _, _), channels = rest, x.shape[1]
    if not from_batch:
        return None
    given = (weight or scales).dtype
    sums, centres = _channel_sums(before, means, x, grad)
    terms = Ref.fresh(dtypes.accumulator(x.dtype), (1, 4, channels))
    results = [each or Ref.fresh(given, (channels,)) for each in out[1:]]
    arguments = [
        terms,
        sums,
        centres,
        scales,
        weight or _ones(given, channels),
        x.numel // channels,
    ]
    kernel = channel_norms.batch_backward_terms_kernel(
        x.dtype.numpy, given.numpy, scales.dtype.numpy
    )
    before.append(Launch("batch moments", kernel, arguments + results, [terms, *results]))
    of_input = out[0] or Ref.fresh(x.dtype, x.shape)
    return _by_channel("batch_norm backward", _input_gradient, of_input, terms, x, grad)


RULES: dict[str, Rule] = {
    "_fused_cross_entropy": _cross_entropy,
    "_fused_cross_entropy_backward": _cross_entropy_backward,
    "native_layer_norm_backward": _norm_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_batch_norm_by_batch": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
}
