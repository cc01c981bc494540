"""`__torch_function__`: taking over public functions from a type or a mode."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from opweave.core.dispatch.overrides import (
    TorchFunctionMode,
    handle_torch_function,
    has_torch_function,
)
from opweave.core.state import state

__all__ = [
    "TorchFunctionMode",
    "handle_torch_function",
    "has_torch_function",
    "has_torch_function_unary",
    "has_torch_function_variadic",
    "is_tensor_like",
    "wrap_torch_function",
]


def has_torch_function_variadic(*args: Any) -> bool:
    return has_torch_function(args)


has_torch_function_unary = has_torch_function_variadic


def is_tensor_like(inp: Any) -> bool:
    return hasattr(type(inp), "__torch_function__")


def wrap_torch_function(dispatcher: Callable[..., Iterable[Any]]) -> Callable[..., Any]:
    """A decorator that lets the arguments which `dispatcher` picks take over a function."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            relevant = tuple(dispatcher(*args, **kwargs))
            if has_torch_function(relevant):
                return handle_torch_function(public, relevant, *args, **kwargs)
            return function(*args, **kwargs)

        return public

    return decorate


def _get_current_function_mode_stack() -> list[TorchFunctionMode]:
    return list(state.function_modes)


def _get_current_function_mode() -> TorchFunctionMode | None:
    return state.function_modes[-1] if state.function_modes else None
