"""`GradBucket`: the gradients of some parameters in one tensor, as communication hooks get it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

import opweave as torch
from opweave.core.dispatch.signs import resolved, signs_of
from opweave.core.storage import Array
from opweave.core.tensor import Tensor, note_write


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
        if (buffer.shape, buffer.device.type) != (self._buffer.shape, "cpu"):
            raise ValueError(
                f"a bucket's buffer must be a CPU tensor of {list(self._buffer.shape)}"
            )
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        """A view of the buffer for each parameter."""
        pairs = zip(self._buffer.split(self._counts), self._parameters, strict=True)
        return [piece.view(parameter.shape) for piece, parameter in pairs]

    def _places(self) -> Iterator[tuple[Tensor, Array]]:
        """`gradients` as arrays. Operators would cost a small model a tenth of its step."""
        flat, start = self._buffer._array, 0
        for parameter, count in zip(self._parameters, self._counts, strict=True):
            yield parameter, flat[start : start + count].reshape(parameter._shape)
            start += count

    def _fill(self, factor: float) -> None:
        """Take the parameters' gradients times `factor`, and zeros for those that have none."""
        with np.errstate(all="ignore"):
            for parameter, place in self._places():
                values = 0 if parameter.grad is None else resolved(parameter.grad)._array
                np.multiply(values, factor, out=place, casting="unsafe")

    def _give_back(self, wanted: Sequence[bool], as_views: bool) -> None:
        """Make the buffer's values the gradients of the `wanted` parameters."""
        views = self.gradients() if as_views else None
        for position, (parameter, place) in enumerate(self._places()):
            if not wanted[position]:
                continue
            if views and parameter.is_contiguous():
                parameter.grad = views[position]
                continue
            if (grad := parameter.grad) is None or signs_of(grad):
                grad = parameter.grad = torch.empty_like(parameter)
            np.copyto(grad._array, place, casting="unsafe")
            note_write(grad)
