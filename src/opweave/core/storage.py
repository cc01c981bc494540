"""The bytes behind tensors."""

from __future__ import annotations

import mmap
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opweave._interrupts import uninterrupted
from opweave.core import devices, dtypes, writers
from opweave.core.identity import Link
from opweave.core.shared_files import SharedFile
from opweave.core.watch import FOREIGN, Address, Loan, Watch
from opweave.kernels import memory

Array = np.ndarray[Any, np.dtype[Any]]
BYTE = np.dtype(np.uint8)
_EXTENSION_TYPE = 2  # such as bfloat16, which the array interface has no name for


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

    __slots__ = (
        *("_bytes", "_nbytes", "_resizable", "_watch"),
        *("_users", "_shared", "filename", "__weakref__"),
    )
    if TYPE_CHECKING:  # `get_type_hints` of a subclass couldn't resolve these
        _bytes: Array | None
        _nbytes: int
        _resizable: bool
        _watch: Watch | None  # made on first need
        # Tensors, which follow the bytes when they move, and the loans of arrays, which can't.
        _users: set[Link]
        _shared: tuple[SharedFile, int] | None  # with where in the file the bytes start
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
        storage._watch, storage._users = watch, set()
        storage._shared = storage.filename = None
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
                place = (SharedFile(os.dup(file.fileno())), 0) if shared else None
        except OSError as error:
            raise RuntimeError(f"can't map {path!r}: {error.strerror}") from error
        storage = cls._over(np.frombuffer(mapping, BYTE), nbytes, resizable=False)
        if shared:
            storage._watch, storage._shared, storage.filename = FOREIGN, place, path
        return storage

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        byte_order: str | None = None,
        count: int = -1,
        offset: int = 0,
        dtype: dtypes.dtype | None = None,
    ) -> UntypedStorage:
        """A copy of `count` elements, by default all, from byte `offset` of a buffer."""
        if not isinstance(dtype, dtypes.dtype):
            raise RuntimeError(f"dtype must be a torch.dtype, not {dtype!r}")
        if byte_order not in ("native", "little", "big") and (byte_order or dtype.itemsize > 1):
            raise RuntimeError(f"byte_order is 'native', 'little' or 'big', not {byte_order!r}")
        data = np.frombuffer(buffer, BYTE)
        nbytes = data.size - offset if count < 0 else count * dtype.itemsize
        if not 0 <= offset <= offset + nbytes <= data.size or nbytes % dtype.itemsize:
            raise ValueError(
                f"can't take {'whole' if count < 0 else count} elements of {dtype} from offset "
                f"{offset} of a buffer of {data.size} bytes"
            )
        data = data[offset : offset + nbytes]
        storage = cls._over((data != 0).view(BYTE) if dtype is dtypes.bool else data.copy(), nbytes)
        if byte_order not in (None, "native", sys.byteorder):
            storage.byteswap(dtype)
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

    def _living_users(self) -> list[Any]:
        links = () if self._bytes is None else self._users.copy()
        return [user for link in links if (user := link()) is not None]

    def _is_held(self) -> bool:
        """Whether an array that can't follow shows these bytes."""
        return any(type(user) is Loan for user in self._living_users())

    def _held_by(self, loan: Loan, shown: Callable[[], Array]) -> Array:
        """A view of the array `shown`, which holds the bytes in place until all its views die."""
        self._users.add(Link(loan, self._users.discard))
        if writers.moving:
            writers.give_way()
        array = shown()
        is_unnamed = array.dtype.isbuiltin == _EXTENSION_TYPE
        named = array.view(f"u{array.itemsize}") if is_unnamed else array
        loan.__array_struct__ = named.__array_struct__
        return np.asarray(loan).view(array.dtype) if is_unnamed else np.asarray(loan)

    def _check_movable(self, action: str) -> None:
        if self._is_held():
            raise RuntimeError(
                f"can't {action} memory that a NumPy array, a DLPack consumer or a slice of the "
                "storage still shows, and would be cut off from: delete that, or clone() the tensor"
            )

    def _move_to(self, data: Array) -> None:
        """Take other bytes, and have every tensor on this storage show them."""
        with uninterrupted():
            self._bytes, self._nbytes = data, data.size
            for user in self._living_users():
                if type(user) is not Loan:
                    user._follow_storage()
            self._note_write()

    def _address(self, offset: int = 0) -> int:
        has_data = self._bytes is not None and self._nbytes
        return self._data().ctypes.data + offset if has_data else 0

    def _exposed(self, address: int) -> int:
        return Address.under(self._watched().lend(), address) if address else 0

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
        return self._exposed(self._address())

    def resizable(self) -> bool:
        return self._resizable and not self._is_held()

    def resize_(self, size: int) -> UntypedStorage:
        """Keep the first bytes. Tensors that no longer fit can't be read until they do again."""
        if size < 0:
            raise RuntimeError(f"a storage can't have {size} bytes")
        if not self._resizable:
            raise RuntimeError(
                f"a storage of {self._nbytes} borrowed or shared bytes is not resizable to {size}"
            )
        if self._bytes is None:
            self._nbytes = size
        elif (size := operator.index(size)) != self._nbytes:
            self._check_movable("resize")
            data = allocate((size,), BYTE)
            data[: self._nbytes] = self._bytes[:size]
            self._move_to(data)
        return self

    def is_shared(self) -> bool:
        """Whether other processes can see writes to these bytes."""
        return self._bytes is not None and self._shared is not None

    def share_memory_(self) -> UntypedStorage:
        """Move to memory that forks, and receivers through `multiprocessing`, share."""
        if self._bytes is None:
            raise RuntimeError(f"a {self.device} storage has no memory to share")
        with writers.paused(self):
            if self._shared is None:
                self._check_movable("share")
                file = SharedFile.holding(self._bytes)
                self._move_to(file.mapped(0, self._nbytes))
                self._resizable, self._watch, self._shared = False, FOREIGN, (file, 0)
        return self

    def byteswap(self, dtype: dtypes.dtype) -> None:
        """Reverse the bytes of each number, in place."""
        width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
        self._data()[: self._nbytes // width * width].view(f"u{width}").byteswap(inplace=True)
        self._note_write()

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
        part = self._held_by(loan := Loan(), lambda: self._data()[index])
        storage = self._over(part, part.size, resizable=False, watch=self._watched())
        storage._users.add(Link(loan, storage._users.discard))  # nor may the slice move away
        if self._shared is not None:
            file, start = self._shared
            storage._shared = file, start + index.indices(self._nbytes)[0]
        return storage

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
