"""Checks on values that composites and traced programs can make without reading them."""

from __future__ import annotations

from typing import Any

from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.declare.primitive import primitive


@primitive(
    "_assert_async(Tensor self) -> ()", "_assert_async.msg(Tensor self, str assert_msg) -> ()"
)
def _assert_async(self: Tensor, *message: str) -> None:
    if self.numel() != 1:
        raise RuntimeError(f"the truth of a tensor of {self.numel()} elements is ambiguous")


@_assert_async.kernel
def _(out: Any, self: Array, message: str = "the asserted value is zero") -> None:
    if not self.item():
        raise RuntimeError(message)


_assert_async.derivatives()
_assert_async.batching(lambda batch, self, *message: batch.call(self.all(), *message))
