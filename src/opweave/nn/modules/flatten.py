"""Layers that merge and split dimensions."""

from __future__ import annotations

from collections.abc import Sequence

from opweave.core.dispatch import public
from opweave.core.tensor import Tensor
from opweave.nn.base.layers import FunctionLayer, describe
from opweave.nn.modules.module import Module


class Flatten(FunctionLayer, function=public.function("flatten"), start_dim=1, end_dim=-1):
    """Merges a range of dimensions: by default, all but the batch."""


class Unflatten(Module):
    """Splits a dimension into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return describe(self, "dim", "unflattened_size")
