"""Tensors on the memory of a mapped file."""

from __future__ import annotations

from opweave.core import dtypes
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor, on_storage


def from_file(
    filename: str, shared: bool | None = None, size: int = 0, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """A row of a file's first `size` elements. Writes reach the file only if `shared`."""
    dtype = dtype or dtypes.get_default_dtype()
    storage = UntypedStorage.from_file(filename, bool(shared), size * dtype.itemsize)
    return on_storage(storage, dtype, (size,), None, 0)
