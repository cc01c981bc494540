"""Evenly spaced numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.symbolic import SymInt, sym_int
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare import Spec, composite, primitive
from opweave.operators.factories import OPTIONS

_INTEGERS = (int, SymInt)


def _count(start: Any, end: Any, step: Any) -> int:
    for number in (start, end, step):
        if type(number) is complex or (type(number) is float and not math.isfinite(number)):
            raise RuntimeError(f"unsupported range: {start} -> {end} in steps of {step}")
    if step == 0:
        raise RuntimeError("step must be nonzero")
    if known(end < start if step > 0 else end > start):
        raise RuntimeError(f"a step of {step} does not lead from {start} to {end}")
    if isinstance(start, _INTEGERS) and isinstance(end, _INTEGERS) and isinstance(step, _INTEGERS):
        return (end - start + step - (1 if step > 0 else -1)) // step
    steps = (end - start) / step
    if known(steps >= 2.0**63):
        raise RuntimeError(f"the range {start} -> {end} in steps of {step} is too long")
    return math.ceil(steps)


@primitive(
    f"arange.start_step(Scalar start, Scalar end, Scalar step=1, *, {OPTIONS}) -> Tensor",
    out="start_out",
)
def arange(start: Any, end: Any, step: Any, dtype: dtypes.dtype | None, *options: Any) -> Spec:
    if dtype is None:
        integral = all(isinstance(each, _INTEGERS) for each in (start, end, step))
        dtype = dtypes.int64 if integral else dtypes.get_default_dtype()
    elif dtype.kind not in "iuf":
        raise NotImplementedError(f"not implemented for {dtype}")
    shape = (_count(start, end, step),)
    if dtype is dtypes.int64 and float in (type(start), type(end), type(step)):
        # Only this dtype truncates its arguments before it counts.
        if known(sym_int(step) == 0):
            raise ValueError(f"step must be nonzero, but {step} is 0 as {dtype}")
        shape = (_count(sym_int(start), sym_int(end), sym_int(step)),)
    geometry.check_shape(shape)
    return Spec(shape, dtype)


@arange.kernel
def _(out: Spec, start: Any, end: Any, step: Any, *options: Any) -> Array:
    wide: Any = np.float64 if out.dtype.kind == "f" else np.int64
    try:
        if wide is np.int64 and step == 1:
            return np.arange(int(start), int(start) + out.shape[0], dtype=wide)
        return np.arange(out.shape[0], dtype=wide) * wide(step) + wide(start)
    except (MemoryError, ValueError, OverflowError) as error:
        raise RuntimeError(f"can't make {out.shape[0]} numbers from {start}: {error}") from None


@composite(f"arange.start(Scalar start, Scalar end, *, {OPTIONS}) -> Tensor", out=False)
def arange_between(start: Any, end: Any, *options: Any) -> Any:
    return aten.arange.start_step.call((start, end, 1, *options))


@composite(f"arange(Scalar end, *, {OPTIONS}) -> Tensor")
def arange_until(end: Any, *options: Any) -> Any:
    return aten.arange.start_step.call((0, end, 1, *options))


@composite(
    f"range.step(Scalar start, Scalar end, Scalar step=1, *, {OPTIONS}) -> Tensor", out="out"
)
def closed_range(start: Any, end: Any, step: Any, dtype: Any, *options: Any) -> Any:
    _count(start, end, step)
    index = aten.arange.default.call((sym_int((end - start) / step) + 1, dtypes.float64, *options))
    return (index * step + start).to(dtype or dtypes.get_default_dtype())


def _with_either_ends(name: str, rest: str) -> list[str]:
    """The schemas of a range whose ends are numbers or tensors."""
    kinds = ("Scalar", "Tensor")
    overloads = {(a, b): f".{a}_{b}" if "Tensor" in (a, b) else "" for a in kinds for b in kinds}
    return [
        f"{name}{overload}({first} start, {last} end, {rest}, *, {OPTIONS}) -> Tensor"
        for (first, last), overload in overloads.items()
    ]


def _spaced_dtype(start: Any, end: Any, dtype: dtypes.dtype | None) -> dtypes.dtype:
    if any(e.is_complex() if isinstance(e, Tensor) else type(e) is complex for e in (start, end)):
        if dtype is not None and not dtype.is_complex:
            raise RuntimeError(f"a range with complex ends can't have dtype {dtype}")
        return dtype or dtypes.get_default_dtype().to_complex()
    return dtype or dtypes.get_default_dtype()


@composite(*_with_either_ends("linspace", "int steps"))
def linspace(start: Any, end: Any, steps: int, dtype: Any, layout: Any, *place: Any) -> Any:
    if steps < 0:
        raise RuntimeError(f"the number of steps must be 0 or more, not {steps}")
    dtype = _spaced_dtype(start, end, dtype)
    if dtype is dtypes.bool and steps > 1:
        raise NotImplementedError(f"not implemented for {dtype}")
    wide = dtypes.complex128 if dtype.is_complex else dtypes.float64
    index = aten.arange.default.call((steps, dtypes.float64, layout, *place))

    def rounded(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return index.new_full((), value, dtype=dtype).to(wide)
        if value.ndim:
            raise RuntimeError(f"start and end must have no dimensions, not {list(value._shape)}")
        return value.detach().to(index.device, dtype).to(wide)

    first, last = rounded(start), rounded(end)
    if steps <= 1:
        return first.to(dtype).repeat(steps)
    narrow = dtypes.accumulator(dtype) if dtype.kind in "fc" else wide
    step = ((last - first).to(narrow) / (steps - 1)).to(wide)
    # Each half counts from its own end, so that both ends are exact.
    head, tail = index.split_with_sizes((steps // 2, steps - steps // 2))
    return aten.cat([first + step * head, last + step * (tail - (steps - 1))]).to(dtype)


@composite(*_with_either_ends("logspace", "int steps, float base=10."))
def logspace(start: Any, end: Any, steps: int, base: float, dtype: Any, *options: Any) -> Any:
    dtype = _spaced_dtype(start, end, dtype)
    wide = dtypes.complex128 if dtype.is_complex else dtypes.float64
    if dtype.kind in "iu":
        start, end = (e.to(dtype) if isinstance(e, Tensor) else sym_int(e) for e in (start, end))
    return aten.pow(base, linspace.body(start, end, steps, wide, *options)).to(dtype)
