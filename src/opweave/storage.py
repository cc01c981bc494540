"""The storage classes, under PyTorch's module name."""

import io

from opweave.core.storage import UntypedStorage
from opweave.core.typed_storage import TypedStorage
from opweave.serialization import load

__all__ = ["TypedStorage", "UntypedStorage"]


def _load_from_bytes(data: bytes) -> TypedStorage | UntypedStorage:
    """How plain pickles that PyTorch wrote restore a storage."""
    return load(io.BytesIO(data), weights_only=True)
