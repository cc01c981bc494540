"""The format before PyTorch 1.6: five pickles, then each storage's length and little-endian data.

The pickles are a magic number, a version, notes on the machine, the object, and the storages' keys.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import IO, Any

from opweave.core import dtypes
from opweave.core.storage import UntypedStorage
from opweave.core.storage_stream import HEADER, MAGIC, VERSION
from opweave.core.typed_storage import TypedStorage
from opweave.operators import pickling
from opweave.serialization.files import Sink
from opweave.serialization.pickler import Contents
from opweave.serialization.reading import DamagedError, read_into
from opweave.serialization.storages import MapLocation, Storages, swap_bytes
from opweave.serialization.unpicklers import SafeUnpickler


def is_start(head: bytes) -> bool:
    if pickle.dumps(MAGIC, 2).startswith(head):
        return True
    return MAGIC.to_bytes(10, "little") in head[:32] or str(MAGIC).encode() in head[:32]


def write(sink: Sink, pickled: bytes, contents: Contents) -> None:
    if sys.byteorder != "little":
        raise NotImplementedError("a big-endian machine can write only the zip format")
    sink.write(HEADER + pickled + pickle.dumps(list(contents), 2))
    for data, count in contents.values():
        sink.write(count.to_bytes(8, "little"))
        sink.write(data.data)
    sink.flush()


class Stream(Storages):
    """An open checkpoint. Its storages are filled only after the object has been built."""

    def __init__(self, file: IO[bytes], map_location: MapLocation) -> None:
        super().__init__(map_location)
        self.file, start = file, file.tell()
        self.size = self.unclaimed = file.seek(0, io.SEEK_END) - file.seek(start)
        self.elements: dict[str, tuple[int, dtypes.dtype]] = {}

    def _plain_value(self) -> Any:
        return SafeUnpickler(self.file, Storages(), encoding="utf-8").load()

    def load_with(self, unpickle: Callable[[IO[bytes], Storages], Any]) -> Any:
        _, version, _ = (self._plain_value() for _ in range(3))
        if version != VERSION:
            raise DamagedError(f"its format's version is not {VERSION}")
        result, keys = unpickle(self.file, self), self._plain_value()
        are_names = type(keys) is list and all(type(key) is str for key in keys)
        if not are_names or sorted(keys) != sorted(self.loaded):
            raise DamagedError("it is damaged: its list of storages does not match its tensors")
        for key in keys:
            self._fill(key)
        return result

    def _fill(self, key: str) -> None:
        (count, dtype), storage = self.elements[key], self.loaded[key]
        nbytes = count * dtype.itemsize
        saved = int.from_bytes(self.file.read(8), "little")
        if saved != count or storage.nbytes() != nbytes or nbytes > self.size:
            raise DamagedError(f"it is truncated or damaged: storage {key!r} has another length")
        if storage._bytes is None:
            self.file.seek(nbytes, io.SEEK_CUR)
            return
        read_into(self.file, storage._bytes)
        if sys.byteorder != "little":
            swap_bytes(storage._bytes, dtype)

    def read(self, key: str, nbytes: int, dtype: dtypes.dtype | None) -> UntypedStorage:
        self.unclaimed -= nbytes
        if self.unclaimed < 0:
            raise DamagedError(f"it is truncated: there is no room for the {nbytes} bytes of {key}")
        return UntypedStorage(nbytes)

    def load(self, record: Any) -> Any:
        match record:
            case ("module", kind, _, _):  # a module's class, saved with its source text
                return kind
            case (*reference, view):
                storage = super().load(reference)
            case _:
                return super().load(record)
        dtype = getattr(storage, "dtype", dtypes.uint8)
        self.elements.setdefault(reference[2], (reference[4], dtype))
        if view is None:
            return storage
        _, offset, count = view
        if not 0 <= offset <= offset + count <= len(storage):
            raise DamagedError(f"a view lies outside storage {reference[2]!r}")
        part = storage.untyped()[offset * dtype.itemsize : (offset + count) * dtype.itemsize]
        return TypedStorage(wrap_storage=part, dtype=dtype)

    def adapt(self, value: Any) -> Any:
        def sharing(storage: Any, *args: Any) -> Any:
            tensor = value(storage, *args)
            if tensor.untyped_storage() is not storage.untyped():
                raise NotImplementedError("a lazily conjugated tensor loads only from a zip file")
            return tensor

        rebuilds = value is pickling._rebuild_tensor_v2 or value is pickling._rebuild_tensor_v3
        return sharing if rebuilds else value
