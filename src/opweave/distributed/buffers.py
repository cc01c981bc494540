"""Tensors as the runs of bytes that MPI reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import opweave as torch
from opweave.core.dispatch.signs import signs_of
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.distributed import messages
from opweave.operators.declare.primitive import check_writable


def _checked(value: Any, written: bool) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected a tensor, not {type(value).__name__}")
    if (value._array is None and not signs_of(value)) or value.is_meta or value.is_quantized:
        raise ValueError("only CPU tensors with data, and not quantized ones, can be sent")
    if written:
        check_writable(value)
    # As in PyTorch, autograd does not see communication.
    return value.data


class Buffer:
    """Tensors, one after another. A lone contiguous one is used in place, and others are copied.

    A buffer that is `read` starts with their values. One that is `written` has them `store`d.
    """

    def __init__(self, tensors: Sequence[Any], *, read: bool, written: bool = False) -> None:
        self.tensors = list(tensors)
        parts = [_checked(each, written) for each in tensors]
        if len(dtypes := {each.dtype for each in parts}) != 1:
            raise ValueError(f"expected tensors of one dtype, not of {len(dtypes)}")
        self.counts = [each.numel() for each in parts]
        self._stored: list[tuple[Tensor, Tensor]] = []
        if len(parts) == 1 and parts[0].is_contiguous() and not signs_of(parts[0]):
            self.flat = parts[0].as_strided(self.counts, (1,))
        else:
            self.flat = torch.empty(sum(self.counts), dtype=parts[0].dtype, device="cpu")
            for part, piece in zip(parts, self.flat.split(self.counts), strict=True):
                if read:
                    piece.view(part.shape).copy_(part)
                if written:
                    self._stored.append((part, piece.view(part.shape)))
        self.bytes: Array = self.flat.view(torch.uint8).numpy()

    def __str__(self) -> str:
        return f"{sum(self.counts)} of {self.flat.dtype}"

    def store(self) -> None:
        with torch.inference_mode():  # which may write to any tensor, from any thread
            for part, piece in self._stored:
                part.copy_(piece)

    def spans(self, counts: Sequence[int]) -> list[range]:
        """The bytes of pieces that have these numbers of elements."""
        return messages.spans(each * self.flat.element_size() for each in counts)

    def apart_from(self, other: Buffer) -> Buffer:
        """This, copied if need be: MPI forbids what is sent and what is received to overlap."""
        if self.flat.dtype != other.flat.dtype:
            raise ValueError(f"can't send {self.flat.dtype} and receive {other.flat.dtype}")
        if np.may_share_memory(self.bytes, other.bytes):
            self.bytes = self.bytes.copy()
        return self
