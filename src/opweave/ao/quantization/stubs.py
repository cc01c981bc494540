"""Layers that mark where a model's quantized part would begin and end. They change nothing."""

from typing import Any

from opweave.core.tensor import Tensor
from opweave.nn.modules.module import Module


class _Mark(Module):
    def __init__(self, qconfig: Any = None) -> None:
        super().__init__()
        if qconfig:
            self.qconfig = qconfig

    def forward(self, x: Tensor) -> Tensor:
        return x


class QuantStub(_Mark):
    """Marks where floats would be quantized."""


class DeQuantStub(_Mark):
    """Marks where quantized values would become floats."""
