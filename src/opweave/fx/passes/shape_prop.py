"""Notes the shapes and dtypes of a graph's values by running it."""

from __future__ import annotations

from typing import Any, NamedTuple

from opweave.core import devices, dtypes, pytree
from opweave.core.geometry import Size
from opweave.core.tensor import Tensor
from opweave.fx.interpreter import Interpreter
from opweave.fx.node import Node, map_aggregate

_FORMATS = (devices.contiguous_format, devices.channels_last, devices.channels_last_3d)


class TensorMetadata(NamedTuple):
    shape: Size
    dtype: dtypes.dtype
    requires_grad: bool
    stride: tuple[int, ...]
    memory_format: devices.memory_format | None
    is_quantized: bool


def _described(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    layout = next((each for each in _FORMATS if value.is_contiguous(each)), None)
    return TensorMetadata(
        value.shape, value.dtype, value.requires_grad, value.stride(), layout, value.is_quantized
    )


class ShapeProp(Interpreter):
    """Gives each node `meta["type"]`, and `meta["tensor_meta"]` if its value holds tensors."""

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if any(isinstance(each, Tensor) for each in pytree.tree_iter(result)):
            n.meta["tensor_meta"] = map_aggregate(result, _described)
        n.meta["type"] = type(result)
        return result

    def propagate(self, *args: Any) -> Any:
        """Run the module on real or fake tensors, and return its result."""
        return self.run(*args)
