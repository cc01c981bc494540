"""Pooling and group norm, with the channels first or last."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opweave.compiler import loops
from opweave.compiler.ir import Launch, Loop, Ref
from opweave.compiler.lowering.rules import Prelude, Rule, constant, zeros
from opweave.compiler.varying import Varying
from opweave.core import dtypes
from opweave.kernels import channel_norms, pooling
from opweave.kernels.fused import Apply
from opweave.native import Value, fma
from opweave.operators.spatial.pooling import adapted_tables, slid_tables


def pool_call(
    name: str, make: Any, arrays: Sequence[Ref], axes: Sequence[pooling.Windows], *rest: Any
) -> Launch | None:
    """A call of a pooling kernel on `out, x, *others`."""
    (out, x, *others), rank = arrays, len(axes)
    if x.dtype.kind != "f":
        return None
    channels_last = all(each.strides[-rank - 1] == 1 for each in arrays)
    is_contiguous = all(each.is_contiguous for each in arrays)
    mode, leading, tables = pooling.arrange(out.shape, axes, channels_last, is_contiguous)
    shown = []
    for each in arrays:
        shape = leading + each.shape[-rank:]
        strides = (0, *each.strides[:-rank])[-2:] + (0,) * (3 - rank) + each.strides[-rank:]
        is_merged = leading[:2] != (1, *each.shape[:-rank])[-2:] or mode > 0
        shown.append(
            each.viewed(*shape) if is_merged else each._replace(shape=shape, strides=strides)
        )
    arguments = [*shown[:2], *map(constant, tables), *axes[-1].shape, *shown[2:], *rest]
    return Launch(name, make(x.dtype.numpy, mode), arguments, [out, *others])


def _maxima(before: Prelude, out: Any, x: Ref, axes: Any) -> Launch | None:
    if out[1].buffer not in before.needed:
        return pool_call("max_pool", pooling.peak_kernel, (out[0], x), axes)
    counter = np.dtype(np.int32 if x.numel < 1 << 31 else np.int64)
    arrays = out[0], x, out[1]
    return pool_call("max_pool", lambda t, mode: pooling.max_kernel(t, mode, counter), arrays, axes)


def _max_pool(rank: int, before: Prelude, out: Any, x: Ref, *rest: Any) -> Launch | None:
    return _maxima(before, out, x, slid_tables(x.shape, out[0].shape, rank, False, *rest[:4]))


def _adaptive_max_pool(rank: int, before: Prelude, out: Any, x: Ref, _: Any) -> Launch | None:
    return _maxima(before, out, x, adapted_tables(x.shape, out[0].shape, rank))


def _avg_pool(rank: int, _: Prelude, out: Ref, x: Ref, *rest: Any) -> Launch | None:
    axes = slid_tables(x.shape, out.shape, rank, rest[4], *rest[:3])
    return pool_call("avg_pool", pooling.mean_kernel, (out, x), axes, rest[5] or 0)


def _adaptive_avg_pool(rank: int, _: Prelude, out: Ref, x: Ref, __: Any) -> Launch | None:
    return pool_call(
        "avg_pool", pooling.mean_kernel, (out, x), adapted_tables(x.shape, out.shape, rank), 0
    )


def _mean(before: Prelude, out: Ref, x: Ref, dim: Any, *_: Any) -> Any:
    """Over whole images, with their channels last."""
    rank = len(x.shape) - 2
    dims = sorted(each % len(x.shape) for each in dim or ()) if 1 <= rank <= 3 else None
    if dims != [*range(2, 2 + rank)] or x.strides[1] != 1 or x.dtype is not out.dtype:
        return None
    if x.numel > out.numel * loops.LONGEST_ROW or not out.is_contiguous:
        return None
    images = out.viewed(*x.shape[:2], *[1] * rank)
    return _at_fixed_sizes(_adaptive_avg_pool, rank, before, images, x, None)


def normalised(x: Value, mean: Value, scale: Value, shift: Value) -> Value:
    return fma(x - mean, scale, shift)


def _group_norm(
    before: Prelude, out: Any, x: Ref, weight: Ref | None, bias: Ref | None, *rest: Any
) -> Loop | None:
    """The second sweep is a formula, so that an activation can join it."""
    (samples, channels, length, groups, eps), dtype = rest, x.dtype
    if dtype not in (dtypes.float32, dtypes.float64):
        return None
    rows = x.permuted((0, *range(2, len(x.shape)), 1))
    interleaved = rows.is_contiguous
    x = x if interleaved else before.contiguous(x)
    data = x.viewed(*((samples, length, channels) if interleaved else (samples, channels, length)))
    # Sums relative to an element of the group do not cancel.
    size, step = channels // groups, 1 if interleaved else length
    firsts = x._replace(shape=(samples, groups, size), strides=(channels * length, size * step, 0))
    before.append(loops.copy_loop(Ref.fresh(dtypes.float64, firsts.shape), firsts))
    centres = before[-1].out.viewed(samples, 1, channels)
    parts = channel_norms.count_parts(samples, x.numel) if interleaved else 1
    sums = Ref.fresh(dtypes.float64, (samples, parts, 2, channels))
    kernel = channel_norms.sums_kernel(dtype.numpy, interleaved, False)
    before.append(Launch("channel sums", kernel, [data, centres, sums], [sums]))
    terms = Ref.fresh(dtype, (3, samples, channels))
    affine = weight or constant(np.ones(channels, dtype.numpy)), bias or zeros(dtype, channels)
    arguments = [sums, centres, *affine, length, float(eps), terms, *out[1:]]
    kernel = channel_norms.group_terms_kernel(dtype.numpy)
    before.append(Launch("group moments", kernel, arguments, [terms, *out[1:]]))
    shape = (samples, channels, *[1] * (len(x.shape) - 2))
    operands = [x, *(terms.viewed(*shape).moved(row * prod(shape)) for row in range(3))]
    formula = Apply(normalised, (), (dtype.numpy,) * 4, dtype.numpy)
    return Loop("group_norm", out[0], formula, operands)


def _at_fixed_sizes(rule: Rule, rank: int, before: Prelude, out: Any, x: Ref, *rest: Any) -> Any:
    """The tables of windows are made when planning."""
    sizes = (*x.shape[-rank:], *(out if type(out) is Ref else out[0]).shape[-rank:])
    return None if Varying in map(type, sizes) else rule(rank, before, out, x, *rest)


RULES: dict[str, Rule] = {"native_group_norm": _group_norm, "mean.dim": _mean}
for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"] = partial(_at_fixed_sizes, _max_pool, _rank)
    RULES[f"adaptive_max_pool{_rank}d"] = partial(_at_fixed_sizes, _adaptive_max_pool, _rank)
    RULES[f"avg_pool{_rank}d"] = partial(_at_fixed_sizes, _avg_pool, _rank)
    RULES[f"_adaptive_avg_pool{_rank}d"] = partial(_at_fixed_sizes, _adaptive_avg_pool, _rank)
