"""`torch._dynamo`: the older spellings of what `compiler` offers."""

from opweave.compat._dynamo import config, eval_frame, exc
from opweave.compiler import allow_in_graph, assume_constant_result, disable, is_compiling
from opweave.compiler.directives import graph_break, mark_dynamic, mark_static
from opweave.compiler.modules import OptimizedModule
from opweave.core.lazy import lazy_getattr as _lazy_getattr

maybe_mark_dynamic = mark_dynamic
_LAZY = {
    "reset": "opweave.compiler.front",
    "set_stance": "opweave.compiler.stances",
    **dict.fromkeys(
        ("list_backends", "lookup_backend", "register_backend"), "opweave.compiler.registry"
    ),
    "explain": "opweave.compiler.explanation",
}

__all__ = [
    *("OptimizedModule", "allow_in_graph", "assume_constant_result", "config", "disable"),
    "eval_frame",
    *("exc", "graph_break", "is_compiling", "mark_dynamic", "mark_static", "maybe_mark_dynamic"),
]


__getattr__ = _lazy_getattr(__name__, homes=_LAZY)


def mark_static_address(t: object, guard: bool = False) -> None:
    """Promise that a tensor's memory does not move. Only CUDA graphs have a use for that."""
