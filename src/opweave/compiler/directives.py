"""Probes and decorators for code that may be compiled. They change nothing in eager calls."""

from typing import Any, TypeVar

from opweave.core.state import state

Marked = TypeVar("Marked")


def is_compiling() -> bool:
    return state.exporting


def is_dynamo_compiling() -> bool:
    return False


def is_exporting() -> bool:
    return state.exporting


def allow_in_graph(fn: Marked) -> Marked:
    """Say that a function may be traced through without reading its bytecode."""
    return fn


def assume_constant_result(fn: Marked) -> Marked:
    """Say that a function always returns the same value."""
    return fn


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Keep a function from being compiled. Usable with or without arguments."""
    return disable if fn is None else fn


def cudagraph_mark_step_begin() -> None:
    """Say that earlier results of CUDA graphs may be overwritten. There are none on a CPU."""
