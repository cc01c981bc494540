"""`GradBucket`: the gradients of some parameters in one tensor, as communication hooks get it."""

from __future__ import annotations

from collections.abc import Sequence

import opweave as torch
from opweave.core.tensor import Tensor


class GradBucket:
    def __init__(self, index: int, parameters: Sequence[Tensor], is_last: bool) -> None:
        self._index, self._parameters, self._is_last = index, list(parameters), is_last
        self._counts = [each.numel() for each in parameters]
        self._buffer = torch.empty(sum(self._counts), dtype=parameters[0].dtype, device="cpu")

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def parameters(self) -> list[Tensor]:
        return self._parameters

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        """A view of the buffer for each parameter."""
        pairs = zip(self._buffer.split(self._counts), self._parameters, strict=True)
        return [piece.view(parameter.shape) for piece, parameter in pairs]
