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
from opweave.serialization.files import Sink
from opweave.serialization.pickler import Contents
from opweave.serialization.reading import DamagedError, end_of
from opweave.serialization.storages import MapLocation, Storages, part_of, read_little_endian
from opweave.serialization.unpicklers import Skimmer, plain_value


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


class _Sizes(Storages):
    """Notes the number of elements in each storage, and the size of one."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[str, tuple[int, int]] = {}

    def load(self, record: Any) -> None:
        match record:
            case ("storage", kind, str(key), _, int(count), *_) if count >= 0:
                self.sizes.setdefault(key, (count, getattr(kind, "dtype", dtypes.uint8).itemsize))


class Stream(Storages):
    """An open checkpoint.

    The data comes last, so the pickle is skimmed to find it: objects may read their tensors as
    they are built.
    """

    def __init__(self, file: IO[bytes], map_location: MapLocation) -> None:
        super().__init__(map_location)
        self.file = file
        self.extents: dict[str, tuple[int, int]] = {}

    def _locate(self, sizes: dict[str, tuple[int, int]]) -> int:
        """Find the storages, and return the position of the checkpoint's end."""
        keys = plain_value(self.file)
        are_names = type(keys) is list and all(type(key) is str for key in keys)
        if not are_names or sorted(keys) != sorted(sizes):
            raise DamagedError("it is damaged: its list of storages does not match its tensors")
        position, size = self.file.tell(), end_of(self.file)
        for key in keys:
            count, width = sizes[key]
            start, nbytes = position + 8, count * width
            self.file.seek(min(position, size))
            if int.from_bytes(self.file.read(8), "little") != count or start + nbytes > size:
                raise DamagedError(
                    f"it is truncated or damaged: storage {key!r} has another length than "
                    f"{nbytes} bytes"
                )
            self.extents[key], position = (start, nbytes), start + nbytes
        return position

    def load_with(self, unpickle: Callable[[IO[bytes], Storages], Any]) -> Any:
        _, version, _ = (plain_value(self.file) for _ in range(3))
        if version != VERSION:
            raise DamagedError(f"its format's version is not {VERSION}")
        start = self.file.tell()
        Skimmer(self.file, found := _Sizes(), encoding="latin1").load()
        length = self.file.tell() - start
        self.file.seek(start)
        pickled = self.file.read(length)
        end = self._locate(found.sizes)
        result = unpickle(io.BytesIO(pickled), self)
        self.file.seek(end)
        return result

    def read(self, key: str, nbytes: int, dtype: dtypes.dtype | None) -> UntypedStorage:
        start, saved = self.extents.get(key, (0, None))
        if saved != nbytes:
            raise DamagedError(f"it is damaged: storage {key!r} has two lengths")
        self.file.seek(start)
        return read_little_endian(self.file, nbytes, dtype)

    def load(self, record: Any) -> Any:
        match record:
            case ("module", kind, _, _):  # a module's class, saved with its source text
                return kind
            case ("storage", *reference, (_, offset, count)):
                return part_of(super().load(("storage", *reference)), offset, count)
            case (*reference, None):
                return super().load(reference)
        return super().load(record)
