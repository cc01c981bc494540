"""`torch._dynamo`: the older spellings of what `compiler` offers."""

from opweave.compat._dynamo import eval_frame
from opweave.compiler import allow_in_graph, assume_constant_result, disable, is_compiling

__all__ = ["allow_in_graph", "assume_constant_result", "disable", "eval_frame", "is_compiling"]


def mark_static_address(t: object, guard: bool = False) -> None:
    """Promise that a tensor's memory does not move. Only CUDA graphs have a use for that."""
