"""The bytes behind tensors."""

from __future__ import annotations

import mmap
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opweave.core import devices
from opweave.core.watch import FOREIGN, Watch
from opweave.kernels import memory

Array = np.ndarray[Any, np.dtype[Any]]
BYTE = np.dtype(np.uint8)


def allocate(shape: tuple[int, ...], element: np.dtype[Any]) -> Array:
    """A contiguous array with no particular values."""
    try:
        return memory.empty(shape, element)
    except (MemoryError, ValueError, OverflowError) as error:
        raise RuntimeError(
            f"can't allocate memory for {list(shape)} of {element}: {error}"
        ) from None


class UntypedStorage:
    """A run of bytes that tensors view. On the meta device it has only a length."""

    __slots__ = ("_bytes", "_nbytes", "_resizable", "_watch", "filename", "__weakref__")
    _bytes: Array | None
    _nbytes: int
    _resizable: bool
    _watch: Watch | None  # made on first need
    filename: str | None

    def __new__(
        cls, source: int | Sequence[int] = 0, *, device: devices.device | str | None = None
    ) -> UntypedStorage:
        place = devices.device(device or "cpu")
        devices.backend_key(place)
        values = None if isinstance(source, int | np.integer) else np.array(list(source), BYTE)
        nbytes = operator.index(source) if values is None else values.size  # type: ignore[arg-type]
        if nbytes < 0:
            raise RuntimeError(f"a storage can't have {nbytes} bytes")
        if place.type == "meta":
            return cls._over(None, nbytes)
        return cls._over(allocate((nbytes,), BYTE) if values is None else values, nbytes)

    @classmethod
    def _over(
        cls, data: Array | None, nbytes: int, *, resizable: bool = True, watch: Watch | None = None
    ) -> UntypedStorage:
        storage = object.__new__(cls)
        storage._bytes, storage._nbytes, storage._resizable = data, nbytes, resizable
        storage._watch, storage.filename = watch, None
        return storage

    @classmethod
    def from_file(
        cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> UntypedStorage:
        """Map the first `nbytes` of a file. Writes reach the file only if `shared`."""
        path = os.fspath(filename)
        if nbytes < 0:
            raise RuntimeError(f"can't map {nbytes} bytes of {path!r}")
        try:
            with open(path, "a+b" if shared else "rb") as file:
                if (size := os.fstat(file.fileno()).st_size) < nbytes:
                    if not shared:
                        raise RuntimeError(f"{path!r} has {size} bytes, not the {nbytes} needed")
                    file.truncate(nbytes)
                access = mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY
                mapping = mmap.mmap(file.fileno(), nbytes, access=access) if nbytes else bytearray()
        except OSError as error:
            raise RuntimeError(f"can't map {path!r}: {error.strerror}") from error
        storage = cls._over(np.frombuffer(mapping, BYTE), nbytes, resizable=False)
        if shared:
            storage._watch, storage.filename = FOREIGN, path
        return storage

    def _data(self) -> Array:
        if self._bytes is None:
            raise NotImplementedError("a meta storage has no data")
        return self._bytes

    def _watched(self) -> Watch:
        if self._watch is None:
            self._watch = Watch()
        return self._watch

    def _note_write(self) -> None:
        if self._watch is not None:
            self._watch.changed()

    @property
    def device(self) -> devices.device:
        return devices.META if self._bytes is None else devices.CPU

    @property
    def _cdata(self) -> int:
        return id(self)

    def nbytes(self) -> int:
        return self._nbytes

    size = __len__ = nbytes

    def element_size(self) -> int:
        return 1

    def data_ptr(self) -> int:
        return int(self._bytes.ctypes.data) if self._bytes is not None and self._nbytes else 0

    def resizable(self) -> bool:
        return self._resizable

    def untyped(self) -> UntypedStorage:
        return self

    def cpu(self) -> UntypedStorage:
        self._data()
        return self

    def tolist(self) -> list[int]:
        return list(self._data().tobytes())

    def clone(self) -> UntypedStorage:
        return self._over(None if self._bytes is None else self._bytes.copy(), self._nbytes)

    def copy_(self, source: UntypedStorage, non_blocking: bool = False) -> UntypedStorage:
        if source._nbytes != self._nbytes:
            raise RuntimeError(f"can't copy {source._nbytes} bytes into {self._nbytes}")
        if self._bytes is not None:
            self._bytes[...] = source._data()
            self._note_write()
        return self

    def fill_(self, value: int) -> UntypedStorage:
        self[:] = value
        return self

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return int(self._data()[operator.index(index)])
        if index.step not in (None, 1):
            raise RuntimeError(f"a storage is sliced with step 1, not {index.step}")
        part = self._data()[index]
        return self._over(part, part.size, resizable=False, watch=self._watched())

    def __setitem__(self, index: int | slice, value: int) -> None:
        self._data()[index] = value
        self._note_write()

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (None if self._bytes is None else bytearray(self._bytes), self._nbytes)

    def __deepcopy__(self, memo: dict[int, Any]) -> UntypedStorage:
        return self.clone()

    def __repr__(self) -> str:
        return f"[torch.storage.UntypedStorage(device={self.device}) of size {self._nbytes}]"


def _restore(data: bytearray | None, nbytes: int) -> UntypedStorage:
    return UntypedStorage._over(None if data is None else np.frombuffer(data, BYTE), nbytes)
