"""`compile`, and what programs use to ask about compilation and to steer it."""

import importlib
from typing import Any

from opweave.compiler.directives import (
    allow_in_graph,
    assume_constant_result,
    cudagraph_mark_step_begin,
    disable,
    is_compiling,
    is_dynamo_compiling,
    is_exporting,
)

# Eager programs import this package for its probes, so capture loads on first use.
_LAZY = {
    **dict.fromkeys(("compile", "reset", "config"), "front"),
    **dict.fromkeys(("list_backends", "register_backend"), "registry"),
}

__all__ = [
    "allow_in_graph",
    "assume_constant_result",
    "cudagraph_mark_step_begin",
    "disable",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
]
__all__ += _LAZY


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value
