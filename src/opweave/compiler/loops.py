"""Operators as `Loop`s: formulas, copies, fills, joins and reductions along rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opweave import native
from opweave.compiler.ir import Call, Loop, Ref
from opweave.compiler.varying import Varying
from opweave.core import dtypes
from opweave.core.tensor import meta_tensor
from opweave.kernels.elementwise import converts_like_numpy, identity
from opweave.kernels.fused import Apply, Reduce
from opweave.operators.declare.pointwise import Pointwise
from opweave.operators.factories import element

# Eager calls on these kinds go to NumPy. The formulas listed mean the same in native code.
_LOGICAL = "eq ne where masked_fill logical_and logical_or logical_xor logical_not"
_BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_not"
_ARITHMETIC = "add sub mul neg lt le gt ge minimum maximum"
_EXACT = {
    "b": frozenset(f"{_LOGICAL} {_BITWISE}".split()),
    "i": frozenset(f"{_LOGICAL} {_BITWISE} {_ARITHMETIC}".split()),
}
# A lane adds its share of a row in order, which stays accurate up to this length.
LONGEST_ROW = 8192


def _is_passable(number: Any, compute: dtypes.dtype) -> bool:
    if type(number) is Varying and (compute.kind == "f" or compute is dtypes.int64):
        return compute.kind == "f" or type(number.value) is int
    if type(number) is Varying:
        number = number.pinned()
    if not isinstance(number, int | float):
        return False
    if compute.kind == "i":
        limit = 1 << 8 * compute.itemsize - 1
        return isinstance(number, int) and -limit <= number < limit
    return isinstance(number, float) or abs(number) < 1 << 53


def _model(value: Any) -> Any:
    """All that promotion asks about an operand."""
    if isinstance(value, Ref):
        return meta_tensor((1,) if value.shape else (), value.dtype)
    return value.value if type(value) is Varying else value


def _passes(checks: Callable[..., None], dtype: dtypes.dtype, args: list[Any]) -> bool:
    """Whether an operator accepts its numbers, which tracing may have known only as symbols."""
    models = list(map(_model, args))
    places = [place for place, each in enumerate(args) if type(each) is Varying]

    def test(*values: Any) -> bool:
        given = dict(zip(places, values, strict=True))
        try:
            checks(dtype, *[given.get(place, each) for place, each in enumerate(models)])
        except RuntimeError:
            return False
        return True

    return args[places[0]].owner.ask(test, *[args[i] for i in places]) if places else test()


def pointwise(call: Call) -> list[Loop] | None:
    op = call.target
    declaration: Pointwise = op.declaration
    planner = declaration.planner(op)
    args = [
        each.pinned() if type(each) is Varying and place in planner.by_value else each
        for place, each in enumerate(call.bound)
    ]
    plan = planner.plan(list(map(_model, args)))
    computes = plan.operands.values()
    is_exact = all(call.name in _EXACT.get(each.kind, ()) for each in computes)
    is_compared = plan.compared and all(each.kind == "f" for each in computes)
    if not (plan.compiles or is_exact or (is_compared and not declaration.numpy_only)):
        return None
    numbers = [(args[i], each) for i, each in plan.operands.items() if i not in plan.tensors]
    if not all(_is_passable(*each) for each in numbers):
        return None
    if declaration.checks and not _passes(declaration.checks, plan.dtype, args):
        return None  # it raises when its turn comes
    operands = [
        float(args[i]) if isinstance(args[i], int) and each.kind == "f" else args[i]
        for i, each in plan.operands.items()
    ]
    term = Apply(plan.formula, plan.constants, tuple(t.numpy for t in computes), plan.dtype.numpy)
    return [Loop(call.name, call.results, term, operands)]


def copy_loop(out: Ref, source: Ref) -> Loop:
    name = "copy" if out.dtype is source.dtype else "convert"
    return Loop(name, out, Apply(identity, (), (source.dtype.numpy,), out.dtype.numpy), [source])


def _copies(*pairs: tuple[Ref, Any]) -> list[Loop] | None:
    for out, source in pairs:
        if not isinstance(source, Ref):
            return None
        if not converts_like_numpy(source.dtype.numpy, out.dtype.numpy):
            return None
    return [copy_loop(*pair) for pair in pairs]


def _fill(out: Ref, value: Any) -> list[Loop] | None:
    term = Apply(identity, (), (out.dtype.numpy,), out.dtype.numpy)
    if type(value) is Varying:
        if type(value.value) is int and out.dtype in (dtypes.int64, dtypes.float32, dtypes.float64):
            return [Loop("fill", out, term, [value])]
        value = value.pinned()  # it may be out of range
    try:
        number = element(value, out.dtype).astype(np.float64 if out.dtype.kind == "f" else np.int64)
    except RuntimeError:
        return None  # it raises when its turn comes
    return [Loop("fill", out, term, [number.item()])]


def _part(ref: Ref, dim: int, start: int, stop: int) -> Ref:
    shape = (*ref.shape[:dim], stop - start, *ref.shape[dim + 1 :])
    return ref._replace(shape=shape).moved(start * ref.strides[dim])


def _cat(out: Ref, pieces: tuple[Ref, ...], dim: int) -> list[Loop] | None:
    pairs, start = [], 0
    for piece in pieces:
        if piece.numel:
            pairs.append((out._replace(shape=piece.shape).moved(start * out.strides[dim]), piece))
            start += piece.shape[dim]
    return _copies(*pairs)


def _pad(out: Ref, source: Ref, pad: tuple[int, ...], value: Any) -> list[Loop] | None:
    if any(each < 0 for each in pad):
        return None
    inside, borders = out, list[Ref]()
    for dim, before in zip(reversed(range(len(out.shape))), pad[::2], strict=False):
        end = before + source.shape[dim]
        borders += _part(inside, dim, 0, before), _part(inside, dim, end, out.shape[dim])
        inside = _part(inside, dim, before, end)
    if (fill := _fill(out, value)) is None:
        return None
    fills = [replace(fill[0], out=border) for border in borders if border.numel]
    return [*fills, copy_loop(inside, source)]


def _reduction(fold: str) -> Callable[..., list[Loop] | None]:
    def lower(out: Ref, x: Ref, dim: Any, *_: Any) -> list[Loop] | None:
        rank = len(x.shape)
        if not rank or x.dtype.kind != "f" or x.dtype is not out.dtype:
            return None
        dims = sorted(each % rank for each in ((dim,) if type(dim) is int else dim or range(rank)))
        kept = x.shape[: rank - len(dims)]
        if dims != list(range(len(kept), rank)):
            return None
        rows, totals = x.reshaped((*kept, x.numel // out.numel)), out.reshaped((*kept, 1))
        if rows is None or totals is None or rows.strides[-1] != 1:
            return None
        if not 1 < rows.shape[-1] <= LONGEST_ROW:
            return None
        # Neighbours are fused only if they see the very same windows.
        totals = out if out.shape == totals.shape else totals
        return [Loop(fold, totals, Reduce(fold, x.dtype.numpy), [x if len(dims) == 1 else rows])]

    return lower


def is_native(ref: Ref) -> bool:
    return native.supports(ref.dtype.numpy)


# Each gets the result and then the operator's arguments.
RULES: dict[str, Callable[..., list[Loop] | None]] = {
    "clone": lambda out, source, *_: _copies((out, source)),
    "_to_copy": lambda out, source, *_: _copies((out, source)),
    "copy": lambda out, _, source, *__: _copies((out, source)),
    "full": lambda out, _, value, *__: _fill(out, value),
    "full_like": lambda out, _, value, *__: _fill(out, value),
    "fill.Scalar": lambda out, _, value: _fill(out, value),
    "new_full": lambda out, _, __, value, *___: _fill(out, value),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "sum.dim_IntList": _reduction("sum"),
    "mean.dim": _reduction("mean"),
    "amax": _reduction("amax"),
    "amin": _reduction("amin"),
}
