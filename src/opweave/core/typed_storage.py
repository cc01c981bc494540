"""PyTorch's older storage classes, which pair the bytes with a dtype."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np

from opweave.core import devices, dtypes, storage_stream
from opweave.core.storage import Array, UntypedStorage

# The word for each dtype in the names of classes such as `FloatStorage` and `FloatTensor`.
LEGACY_NAMES = {
    dtypes.bool: "Bool",
    dtypes.uint8: "Byte",
    dtypes.int8: "Char",
    dtypes.int16: "Short",
    dtypes.int32: "Int",
    dtypes.int64: "Long",
    dtypes.float16: "Half",
    dtypes.bfloat16: "BFloat16",
    dtypes.float32: "Float",
    dtypes.float64: "Double",
    dtypes.complex64: "ComplexFloat",
    dtypes.complex128: "ComplexDouble",
}
STORAGE_NAMES = {
    **LEGACY_NAMES,
    dtypes.quint8: "QUInt8",
    dtypes.qint8: "QInt8",
    dtypes.qint32: "QInt32",
}


class TypedStorage:
    """An untyped storage seen as a row of elements."""

    def __init__(
        self,
        source: int | Sequence[Any] = 0,
        *,
        wrap_storage: UntypedStorage | None = None,
        dtype: dtypes.dtype | None = None,
        device: devices.device | str | None = None,
        _internal: bool = False,
    ) -> None:
        self.dtype = dtype or dtypes.get_default_dtype()
        if wrap_storage is not None:
            if not isinstance(wrap_storage, UntypedStorage):
                raise TypeError(f"expected an UntypedStorage, not {type(wrap_storage).__name__}")
            self._untyped_storage = wrap_storage
            return
        count = len(source) if isinstance(source, Sequence) else operator.index(source)
        self._untyped_storage = UntypedStorage(count * self.dtype.itemsize, device=device)
        if isinstance(source, Sequence) and self.device != devices.META:
            self[:] = source

    def _elements(self) -> Array:
        return self._untyped_storage._data()[: len(self) * self.dtype.itemsize].view(
            self.dtype.numpy
        )

    def untyped(self) -> UntypedStorage:
        return self._untyped_storage

    @property
    def device(self) -> devices.device:
        return self._untyped_storage.device

    @property
    def _cdata(self) -> int:
        return self._untyped_storage._cdata

    def size(self) -> int:
        return self.nbytes() // self.dtype.itemsize

    __len__ = size

    def nbytes(self) -> int:
        return self._untyped_storage.nbytes()

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        return self._untyped_storage.data_ptr()

    @property
    def filename(self) -> str | None:
        return self._untyped_storage.filename

    def resizable(self) -> bool:
        return self._untyped_storage.resizable()

    def resize_(self, size: int) -> TypedStorage:
        self._untyped_storage.resize_(size * self.dtype.itemsize)
        return self

    def is_shared(self) -> bool:
        return self._untyped_storage.is_shared()

    def share_memory_(self) -> TypedStorage:
        self._untyped_storage.share_memory_()
        return self

    def copy_(self, source: TypedStorage | UntypedStorage, non_blocking: bool = False) -> Self:
        """Copy the bytes of a storage that has as many."""
        self._untyped_storage.copy_(source.untyped())
        return self

    def tolist(self) -> list[Any]:
        return self._elements().tolist()

    def clone(self) -> TypedStorage:
        return copy.deepcopy(self)

    def fill_(self, value: Any) -> TypedStorage:
        self[:] = value
        return self

    def __getitem__(self, index: int) -> Any:
        return self._elements()[operator.index(index)].item()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._elements()[index] = value
        self._untyped_storage._note_write()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.dtype not in STORAGE_NAMES or self.device == devices.META:
            return super().__reduce_ex__(protocol)
        kind, data = f"{STORAGE_NAMES[self.dtype]}Storage", self._elements().view(np.uint8)
        return _load_from_bytes, (storage_stream.encode(kind, len(self), data),)

    def __copy__(self) -> TypedStorage:
        return TypedStorage(wrap_storage=self._untyped_storage, dtype=self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> TypedStorage:
        twin = copy.deepcopy(self._untyped_storage, memo)
        return TypedStorage(wrap_storage=twin, dtype=self.dtype)

    def __repr__(self) -> str:
        described = f"dtype={self.dtype}, device={self.device}"
        return f"[torch.storage.TypedStorage({described}) of size {len(self)}]"


class StorageType(type):
    """The type of `FloatStorage` and its siblings, which stand for a dtype's typed storages."""

    if TYPE_CHECKING:
        dtype: dtypes.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> TypedStorage:
        return TypedStorage(*args, **kwargs, dtype=cls.dtype)

    def from_buffer(
        cls, buffer: Any, byte_order: str | None = None, count: int = -1, offset: int = 0
    ) -> TypedStorage:
        """A copy of `count` elements, by default all, from byte `offset` of a buffer."""
        storage = UntypedStorage.from_buffer(buffer, byte_order, count, offset, cls.dtype)
        return cls(wrap_storage=storage)

    def _from_buffer(cls, buffer: Any) -> TypedStorage:
        """A copy of a buffer's bytes."""
        return cls.from_buffer(buffer, "native")

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, TypedStorage) and instance.dtype is cls.dtype


STORAGE_TYPES = {
    f"{word}Storage": StorageType(f"{word}Storage", (), {"dtype": dtype, "__module__": "opweave"})
    for dtype, word in STORAGE_NAMES.items()
}


def _load_from_bytes(stream: bytes) -> TypedStorage:
    """How a plain pickle restores a storage."""
    kind, count, data = storage_stream.decode(stream)
    dtype = STORAGE_TYPES.get(kind, STORAGE_TYPES["ByteStorage"]).dtype
    if len(data) != count * dtype.itemsize:
        raise RuntimeError(f"a saved storage of {count} elements has {len(data)} bytes")
    untyped = UntypedStorage._over(np.frombuffer(data, np.uint8), len(data))
    return TypedStorage(wrap_storage=untyped, dtype=dtype)


def is_storage(obj: object) -> bool:
    """Whether `obj` is a typed or an untyped storage."""
    return isinstance(obj, TypedStorage | UntypedStorage)
