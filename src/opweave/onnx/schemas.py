"""The element types that ONNX's specification allows for an operator's inputs and results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from opweave.core import dtypes
from opweave.onnx import extra

Types = tuple[dtypes.dtype | None, ...]


def _name(dtype: dtypes.dtype) -> str:
    return f"tensor({extra.load('onnx_ir').DataType.from_numpy(dtype.numpy).name.lower()})"


@cache
def refused_type(op_type: str, opset: int, inputs: Types, results: Types) -> dtypes.dtype | None:
    """The first of these types that the operator can't have in its place. None is no tensor."""
    definitions = extra.load("onnx.defs")
    if not definitions.has(op_type, opset):
        raise NotImplementedError(f"opset {opset} has no operator {op_type}")
    schema = definitions.get_schema(op_type, opset)
    for formals, actuals in ((schema.inputs, inputs), (schema.outputs, results)):
        # The last parameter may be variadic.
        allowed: Sequence[set[str]] = [each.types for each in formals]
        for place, dtype in enumerate(actuals if allowed else ()):
            if dtype is not None and _name(dtype) not in allowed[min(place, len(allowed) - 1)]:
                return dtype
    return None
