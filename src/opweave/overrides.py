"""`__torch_function__`: taking over public functions from a type or a mode."""

from typing import Any

from opweave.core.dispatch.overrides import (
    TorchFunctionMode,
    handle_torch_function,
    has_torch_function,
)

__all__ = [
    "TorchFunctionMode",
    "handle_torch_function",
    "has_torch_function",
    "has_torch_function_unary",
    "has_torch_function_variadic",
    "is_tensor_like",
]


def has_torch_function_variadic(*args: Any) -> bool:
    return has_torch_function(args)


has_torch_function_unary = has_torch_function_variadic


def is_tensor_like(inp: Any) -> bool:
    return hasattr(type(inp), "__torch_function__")
