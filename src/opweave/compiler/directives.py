"""Probes and decorators for code that may be compiled. They change nothing in eager calls."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, TypeVar

from opweave.capture import marks
from opweave.capture.marks import Treatment
from opweave.core import geometry
from opweave.core.state import state
from opweave.core.tensor import Tensor

Marked = TypeVar("Marked")


def is_compiling() -> bool:
    """Whether `compile` or `export` is tracing the caller."""
    return marks.is_capturing() or state.exporting


def is_dynamo_compiling() -> bool:
    """Whether `compile` is tracing the caller."""
    return marks.is_capturing()


def is_exporting() -> bool:
    return state.exporting


def cudagraph_mark_step_begin() -> None:
    """Say that earlier results of CUDA graphs may be overwritten. There are none on a CPU."""


def _marked(fn: Marked, treatment: Treatment) -> Marked:
    if not callable(fn):
        raise AssertionError(f"expected a callable, not {type(fn).__name__}")
    marks.treatments[fn.__func__ if isinstance(fn, MethodType) else fn] = treatment
    return fn


def allow_in_graph(fn: Any) -> Any:
    """Make a function one node of the graph, unless it shares Python state with the trace."""
    if isinstance(fn, list | tuple):
        return [allow_in_graph(each) for each in fn]
    # A constructor gives no tensor, and is traced as it is.
    return fn if isinstance(fn, type) else _marked(fn, Treatment.KEEP_WHOLE)


def assume_constant_result(fn: Marked) -> Marked:
    """Have a function called while tracing, and its result used ever after."""
    return _marked(fn, Treatment.CONSTANT)


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Leave a function to Python, and if `recursive`, all that it calls. Usable as a decorator."""
    if fn is None:
        return functools.partial(disable, recursive=recursive, reason=reason)
    if isinstance(fn, FunctionType | MethodType):
        fn = _wrapped(fn, recursive)
    elif not recursive:
        raise NotImplementedError(
            f"disable with recursive=False takes a function or a method, not {type(fn).__name__}"
        )
    elif isinstance(fn, type):
        fn.__call__ = disable(fn.__call__, reason=reason)  # type: ignore[method-assign]
    _marked(fn, Treatment.SKIP if recursive else Treatment.SKIP_FRAME)
    if reason:
        marks.reasons[fn] = reason
    return fn


def _wrapped(fn: Callable[..., Any], recursive: bool) -> Callable[..., Any]:
    @functools.wraps(fn)
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        run = None if recursive else marks.frame_runner.get()
        return fn(*args, **kwargs) if run is None else run(fn, args, kwargs)

    return uncompiled


@disable
def graph_break(msg: str = "") -> None:
    """End the graph here."""


def _mark(t: Tensor, index: int | Sequence[int], bounds: Callable[[int], Any]) -> None:
    dims = [geometry.wrap_dim(d, t.ndim) for d in ([index] if isinstance(index, int) else index)]
    marks.dimensions[t] = (marks.dimensions.get(t) or {}) | {d: bounds(t.size(d)) for d in dims}


def mark_dynamic(
    t: Tensor, index: int | Sequence[int], *, min: int | None = None, max: int | None = None
) -> None:
    """Make some sizes of an input symbolic from the first graph on, within optional bounds."""

    def bounds(size: int) -> tuple[int, int | None]:
        if size < (min or 0) or (max is not None and size > max):
            raise ValueError(f"the size {size} is outside the range from {min} to {max}")
        return min or 0, max

    _mark(t, index, bounds)


def mark_static(t: Tensor, index: int | Sequence[int] | None = None) -> None:
    """Keep some sizes of an input, or all of them, from becoming symbolic."""
    _mark(t, range(t.ndim) if index is None else index, lambda size: None)
