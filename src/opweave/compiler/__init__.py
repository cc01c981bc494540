"""What programs use to ask about compilation and to steer it."""

from opweave.compiler.directives import (
    allow_in_graph,
    assume_constant_result,
    cudagraph_mark_step_begin,
    disable,
    is_compiling,
    is_dynamo_compiling,
    is_exporting,
)
from opweave.compiler.front import compile, reset

__all__ = [
    "compile",
    "reset",
    "allow_in_graph",
    "assume_constant_result",
    "cudagraph_mark_step_begin",
    "disable",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
]
