"""The gradients of convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from opweave.compiler import loops
from opweave.compiler.ir import Launch, Loop, Ref
from opweave.compiler.lowering import sums
from opweave.compiler.lowering.convolution import in_place, with_three_axes
from opweave.compiler.lowering.rules import Prelude, Rule, constant, zeros
from opweave.compiler.lowering.spatial import pool_call
from opweave.core import dtypes
from opweave.kernels import pooling
from opweave.kernels.convolution import arrays
from opweave.kernels.convolution.dense import dense_weight_gradient
from opweave.kernels.convolution.direct import direct_weight_gradient, suits_direct
from opweave.kernels.convolution.window import Axis, as_arguments
from opweave.operators.convolution import Sliding
from opweave.operators.spatial.pooling import adapted_tables, slid_tables


def _spaced(ref: Ref, firsts: Sequence[int], steps: Sequence[int], counts: Sequence[int]) -> Ref:
    """Evenly spaced elements of the last axes."""
    kept = len(ref.shape) - len(counts)
    strides = ref.strides[kept:]
    return ref._replace(
        shape=(*ref.shape[:kept], *counts),
        strides=(*ref.strides[:kept], *(a * b for a, b in zip(steps, strides, strict=True))),
    ).moved(sum(a * b for a, b in zip(firsts, strides, strict=True)))


def _input_gradient(before: Prelude, out: Ref, grad: Ref, weight: Ref, sliding: Sliding) -> None:
    """An ordinary convolution for each position within the stride, with the taps reversed."""
    groups, (filters, channels, *taps) = sliding.groups, weight.shape
    axes = map(Axis, out.shape[2:], taps, *sliding[:3])
    phases = list(itertools.product(*map(arrays.phases_of, axes)))
    if sum(prod(part[2].outputs for part in phase) for phase in phases) < prod(out.shape[2:]):
        before.append(loops.copy_loop(out, zeros(out.dtype)))  # no tap reaches some inputs
    by_group = before.reshaped(weight, groups, filters // groups, channels, *taps)
    by_group = by_group.permuted((0, 2, 1, *range(3, len(by_group.shape))))
    for phase in phases:
        places, chosen, windows = zip(*phase, strict=True)
        counts, sizes = [each.taps for each in windows], [each.outputs for each in windows]
        lasts = [part.start + (n - 1) * part.step for part, n in zip(chosen, counts, strict=True)]
        flipped = before.copied(_spaced(by_group, lasts, [-each.step for each in chosen], counts))
        flipped = flipped.viewed(groups * channels, filters // groups, *counts)
        shown = _spaced(out, [each.start for each in places], sliding.stride, sizes)
        written = out if shown == out else Ref.fresh(out.dtype, shown.shape)
        forwards = list(map(arrays.reversed_axis, windows))
        before.append(in_place(before, written, grad, flipped, None, forwards, groups))
        if written is not out:
            before.append(loops.copy_loop(shown, written))


def _weight_gradient(before: Prelude, out: Ref, grad: Ref, x: Ref, sliding: Sliding) -> None:
    axes = list(map(Axis, grad.shape[2:], out.shape[2:], *sliding[:3]))
    (batch, filters, *sizes), groups = grad.shape, sliding.groups
    if suits_direct(grad.shape, x.shape[1], axes, groups):
        kernel = direct_weight_gradient(out.dtype.numpy)
        arguments = [*map(with_three_axes, (out, grad, x)), *as_arguments(axes)]
    else:
        kernel = dense_weight_gradient(out.dtype.numpy)
        shape, window = arrays.merged_axes(x.shape, axes)
        matrices = out.viewed(groups, filters // groups, out.numel // filters)
        images = before.contiguous(x).viewed(*shape)
        arguments = [matrices, grad.viewed(batch, filters, prod(sizes)), images, False, *window]
    before.append(Launch("convolution weight backward", kernel, arguments, [out]))


def _convolution_backward(
    before: Prelude, out: Any, grad: Ref, x: Ref, weight: Ref, _: Any, *options: Any
) -> Launch | Loop | None:
    sliding, (of_input, of_weight, of_bias) = Sliding.of(len(x.shape) - 2, options[:-1]), out
    if sliding.transposed or grad.dtype not in (dtypes.float32, dtypes.float64):
        return None
    is_depthwise = x.shape[1] == grad.shape[1] == sliding.groups
    if is_depthwise or not all(each.is_contiguous for each in out if each):
        return None
    grad = before.contiguous(grad)
    if of_bias:
        before.append(sums.total(before, of_bias, grad, (0, *range(2, len(grad.shape)))))
    if of_weight:
        _weight_gradient(before, of_weight, grad, x, sliding)
    if of_input:
        _input_gradient(before, of_input, grad, weight, sliding)
    return before.pop() if before else None


def _max_pool_backward(
    rank: int, before: Prelude, out: Ref, grad: Ref, _: Ref, indices: Ref
) -> Launch | None:
    leading = (1, *out.shape[:-rank])[-2:]
    planes = out.reshaped((*leading, prod(out.shape[-rank:])))
    if planes is None or out.dtype.kind != "f" or 1 not in planes.strides[1:]:
        return None
    operands = [before.reshaped(a, *leading, prod(a.shape[-rank:])) for a in (grad, indices)]
    kernel = pooling.route_kernel(out.dtype.numpy, planes.strides[2] != 1)
    return Launch("max_pool backward", kernel, [planes, *operands], [out])


def _spread(out: Ref, grad: Ref, axes: Any, divisor: int) -> Launch | None:
    covering, weights = pooling.transposed(out.shape, axes, divisor)
    tables = map(constant, weights)
    return pool_call("avg_pool backward", pooling.weighted_kernel, (out, grad), covering, *tables)


def _avg_pool_backward(rank: int, _: Prelude, out: Ref, grad: Ref, *rest: Any) -> Launch | None:
    axes = slid_tables(out.shape, grad.shape, rank, rest[5], *rest[1:4])
    return _spread(out, grad, axes, rest[6] or 0)


def _adaptive_avg_pool_backward(
    rank: int, _: Prelude, out: Ref, grad: Ref, __: Ref
) -> Launch | None:
    return _spread(out, grad, adapted_tables(out.shape, grad.shape, rank), 0)


RULES: dict[str, Rule] = {"convolution_backward": _convolution_backward}
for _rank in (2, 3):
    RULES[f"adaptive_max_pool{_rank}d_backward"] = partial(_max_pool_backward, _rank)
    RULES[f"avg_pool{_rank}d_backward"] = partial(_avg_pool_backward, _rank)
    RULES[f"_adaptive_avg_pool{_rank}d_backward"] = partial(_adaptive_avg_pool_backward, _rank)
