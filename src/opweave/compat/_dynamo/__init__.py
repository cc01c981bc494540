"""`torch._dynamo`: the older spellings of what `compiler` offers."""

from opweave.compat._dynamo import eval_frame
from opweave.compiler import allow_in_graph, assume_constant_result, disable, is_compiling

__all__ = ["allow_in_graph", "assume_constant_result", "disable", "eval_frame", "is_compiling"]
