"""`torch._dynamo`: the older spellings of what `compiler` offers."""

import importlib
from typing import Any

from opweave.compat._dynamo import eval_frame, exc
from opweave.compiler import allow_in_graph, assume_constant_result, disable, is_compiling
from opweave.compiler.directives import graph_break, mark_dynamic, mark_static
from opweave.compiler.modules import OptimizedModule

maybe_mark_dynamic = mark_dynamic
_LAZY = {
    **dict.fromkeys(("reset", "config"), "front"),
    **dict.fromkeys(("list_backends", "lookup_backend", "register_backend"), "registry"),
    "explain": "explanation",
}

__all__ = [
    *("OptimizedModule", "allow_in_graph", "assume_constant_result", "disable", "eval_frame"),
    *("exc", "graph_break", "is_compiling", "mark_dynamic", "mark_static", "maybe_mark_dynamic"),
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'torch._dynamo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"opweave.compiler.{_LAZY[name]}"), name)


def mark_static_address(t: object, guard: bool = False) -> None:
    """Promise that a tensor's memory does not move. Only CUDA graphs have a use for that."""
