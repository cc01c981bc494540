"""`compile`, and what programs use to ask about compilation and to steer it."""

from opweave.compiler.directives import (
    allow_in_graph,
    assume_constant_result,
    cudagraph_mark_step_begin,
    disable,
    is_compiling,
    is_dynamo_compiling,
    is_exporting,
)
from opweave.core.lazy import lazy_getattr as _lazy_getattr

# Eager programs import this package for its probes, so capture loads on first use.
_LAZY = {
    **dict.fromkeys(("compile", "reset"), ".front"),
    **dict.fromkeys(("get_default_backend", "set_default_backend"), ".registry"),
    "config": "opweave.capture.config",
    "set_stance": ".stances",
    **dict.fromkeys(("list_backends", "register_backend"), ".registry"),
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


__getattr__ = _lazy_getattr(__name__, homes=_LAZY)
