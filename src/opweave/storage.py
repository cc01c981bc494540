"""The storage classes, under PyTorch's module name."""

from opweave.core.storage import UntypedStorage
from opweave.core.typed_storage import TypedStorage, _load_from_bytes

__all__ = ["TypedStorage", "UntypedStorage", "_load_from_bytes"]
