"""Tensors whose memory is shared between processes."""

from __future__ import annotations

from opweave.core.dispatch.public import tensor_method
from opweave.core.tensor import Tensor


@tensor_method
def share_memory_(self: Tensor) -> Tensor:
    """Move the storage to memory that forks, and receivers through `multiprocessing`, share."""
    self.untyped_storage().share_memory_()
    return self


@tensor_method
def is_shared(self: Tensor) -> bool:
    """Whether other processes can see writes to this tensor."""
    return self.untyped_storage().is_shared()
