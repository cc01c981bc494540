"""Changes of rank, as a `Function.symbolic` can call them."""

from __future__ import annotations

from typing import Any

from opweave.onnx.functions import GraphContext, Operand


def select(g: GraphContext, self: Operand, dim: int, index: Operand | int) -> Any:
    return g.op("Gather", self, index, axis_i=dim)


def squeeze(g: GraphContext, self: Operand, dim: int | None = None) -> Any:
    if dim is None:
        return g.op("Squeeze", self)
    if self.sizes is None or type(self.sizes[dim]) is not int:
        return g.op("Squeeze", self, [dim])  # which fails the run unless the size is 1
    return g.op("Squeeze", self, [dim]) if self.sizes[dim] == 1 else self


def unsqueeze(g: GraphContext, self: Operand, dim: int) -> Any:
    return g.op("Unsqueeze", self, [dim])
