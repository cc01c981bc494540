"""Lookups and stores by index."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from opweave.compiler.ir import Launch, Loop, Ref
from opweave.compiler.loops import copy_loop
from opweave.compiler.lowering.rules import Prelude, Rule
from opweave.compiler.varying import Varying
from opweave.core import dtypes
from opweave.kernels.elementwise import converts_like_numpy
from opweave.kernels.indexing import Inner, lookup_kernel, pick_kernel, scatter_kernel
from opweave.kernels.placing import count_kernel, place_kernel
from opweave.native.steps import MOST_ARGUMENTS

# Elements are picked one at a time, so eager code is faster for more than this.
_MOST_PICKED = 16384


def _embedding(before: Prelude, out: Ref, table: Ref, index: Ref, *_: Any) -> Launch | None:
    if not table.is_contiguous:
        return None
    arguments = [
        out.viewed(index.numel, table.shape[1]),
        table,
        before.reshaped(index, index.numel),
    ]
    return Launch("embedding", lookup_kernel(out.dtype.numpy, index.dtype.numpy), arguments, [out])


def _pick(
    name: str, out: Ref, source: Ref, steps: Sequence[int], indices: dict[int, Ref]
) -> Launch | None:
    """`source`, read with the strides `steps` and moved along some dimensions by `indices`."""
    if out.numel > _MOST_PICKED or any(each.dtype is not dtypes.int64 for each in indices.values()):
        return None
    arguments: list[Any] = [out, source, source._replace(shape=out.shape, strides=tuple(steps))]
    for dim, index in indices.items():
        arguments += index.expanded(out.shape), source.shape[dim], source.strides[dim]
    kernel = pick_kernel(out.dtype.numpy, len(out.shape), len(indices), name == "index")
    return Launch(name, kernel, arguments, [out]) if len(arguments) <= MOST_ARGUMENTS else None


def _gather(_: Prelude, out: Ref, source: Ref, dim: int, index: Ref, *__: Any) -> Launch | None:
    if not source.shape or len(index.shape) != len(source.shape):
        return None
    steps = list(source.strides)
    steps[dim] = 0
    return _pick("gather", out, source, steps, {dim: index})


def _index(_: Prelude, out: Ref, source: Ref, indices: Sequence[Ref | None]) -> Launch | None:
    if not indices or None in indices:
        return None
    whole = source.strides[len(indices) :]
    padding = (1,) * len(whole)
    spread = {
        dim: index._replace(shape=index.shape + padding, strides=index.strides + padding)
        for dim, index in enumerate(filter(None, indices))
    }
    return _pick("index", out, source, (0,) * (len(out.shape) - len(whole)) + whole, spread)


def _place(name: str, out: Ref, window: Ref, dim: int, index: Ref, source: Ref) -> Launch | None:
    """Store `source` in a `window` of `out`, after `index` has moved that along `dim`."""
    if index.dtype is not dtypes.int64 or source.dtype is not out.dtype:
        return None
    if index.strides[-1] and index.numel > _MOST_PICKED:
        return None
    kernel = place_kernel(out.dtype.numpy, len(index.shape), name == "index_put")
    arguments = [out, window, source, index, out.shape[dim], out.strides[dim]]
    return Launch(name, kernel, arguments, [out])


def _scatter(_: Prelude, out: Ref, __: Ref, dim: int, index: Ref, source: Ref) -> Any:
    if not len(out.shape) == len(index.shape) == len(source.shape) > 0:
        return None
    steps = list(out.strides)
    steps[dim] = 0
    window = out._replace(shape=index.shape, strides=tuple(steps))
    return _place("scatter", out, window, dim, index, source._replace(shape=index.shape))


def _index_put(_: Prelude, out: Ref, __: Ref, indices: Any, source: Ref, adds: bool) -> Any:
    given = [dim for dim, each in enumerate(indices) if each is not None]
    if adds or len(given) != 1:
        return None
    (dim,), index = given, indices[given[0]]
    later = len(out.shape) - dim - 1
    shape = (*out.shape[:dim], *index.shape, *out.shape[dim + 1 :])
    if not shape or len(source.shape) > len(shape) or index.dtype is not dtypes.int64:
        return None
    steps = (*out.strides[:dim], *[0] * len(index.shape), *out.strides[dim + 1 :])
    index = index._replace(shape=index.shape + (1,) * later, strides=index.strides + (0,) * later)
    window, index = out._replace(shape=shape, strides=steps), index.expanded(shape)
    return _place("index_put", out, window, dim, index, source.expanded(shape))


def _scatter_add(
    before: Prelude, out: Ref, _: Ref, dim: int, index: Ref, source: Ref
) -> Launch | None:
    """Such as the gradient of an embedding, or of `gather`."""
    rank = len(out.shape)
    if out.dtype not in (dtypes.float32, dtypes.float64) or index.dtype is not dtypes.int64:
        return None
    if not rank or not len(index.shape) == len(source.shape) == rank:
        return None
    dim %= rank
    outer, inner = prod(index.shape[:dim]), prod(index.shape[dim + 1 :])
    covered = out._replace(shape=(*index.shape[:dim], out.shape[dim], *index.shape[dim + 1 :]))
    if (table := covered.reshaped((outer, out.shape[dim], inner))) is None:
        return None
    places, values = (
        before.reshaped(each, outer, index.shape[dim], inner)
        for each in (index, source._replace(shape=index.shape))
    )
    by_rows = (places.strides[2], table.strides[2], values.strides[2]) == (0, 1, 1)
    kind = Inner.ROW if by_rows else Inner.ANYTHING
    kernel = scatter_kernel(out.dtype.numpy, kind, "sum")
    return Launch("scatter_add", kernel, [table, places, values], [out])


def _copy(_: Prelude, out: Ref, __: Ref, source: Ref, *___: Any) -> Loop | None:
    is_exact = converts_like_numpy(source.dtype.numpy, out.dtype.numpy)
    return copy_loop(out, source) if is_exact else None


def _arange(_: Prelude, out: Ref, start: Any, __: Any, step: Any, *___: Any) -> Launch | None:
    given = [each.value if type(each) is Varying else each for each in (start, step)]
    if out.dtype is not dtypes.int64 or any(type(each) is not int for each in given):
        return None
    return Launch("arange", count_kernel(), [out, start, step], [out])


RULES: dict[str, Rule] = {
    "arange.start_step": _arange,
    "embedding": _embedding,
    "gather": _gather,
    "copy_": _copy,
    "scatter_.src": _scatter,
    "scatter_add_": _scatter_add,
    "index_put_": _index_put,
    "index.Tensor": _index,
}
