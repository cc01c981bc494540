"""PyTorch's first format: a tar archive of `storages`, `tensors` and a `pickle` that uses both.

Each of the first two is a pickled count, and then that many pickled headers, each followed by
little-endian numbers.
"""

from __future__ import annotations

import importlib
import io
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import UntypedStorage
from opweave.operators import pickling
from opweave.serialization.reading import DamagedError, Window, end_of
from opweave.serialization.storages import MapLocation, Storages, part_of, read_little_endian
from opweave.serialization.unpicklers import MALFORMED, plain_value

_MEMBERS = ("storages", "tensors", "pickle")


def is_start(head: bytes) -> bool:
    return head[257:262] == b"ustar"


class Tar(Storages):
    """An open checkpoint. Nothing is extracted to the disk."""

    def __init__(self, file: IO[bytes], map_location: MapLocation) -> None:
        super().__init__(map_location)
        self.file, self.start = file, file.tell()
        self.size = end_of(file) - self.start
        self.objects: dict[str, Any] = {}  # the storages and the tensors
        tarfile = importlib.import_module("tarfile")  # slow to import, and seldom needed
        whole = Window(file, self.start, self.size)
        try:
            with tarfile.open(fileobj=whole, mode="r:") as archive:
                self.members = {each.name: each for each in archive if each.isfile()}
        except tarfile.TarError as error:
            raise DamagedError(f"it is a truncated or damaged tar archive ({error})") from None
        if not self.members.keys() >= set(_MEMBERS):
            raise DamagedError("it is truncated, or a tar archive of other files: unpack it first")

    def _open(self, name: str) -> None:
        entry = self.members[name]
        size = min(entry.size, self.size - entry.offset_data)
        self.member: Any = Window(self.file, self.start + entry.offset_data, size)

    def _headers(self, name: str) -> Iterator[Any]:
        self._open(name)
        return (plain_value(self.member) for _ in range(plain_value(self.member)))

    def _integers(self, count: int, code: str = "q") -> tuple[int, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self.member.read(layout.size))

    def read(self, key: str, nbytes: int, dtype: dtypes.dtype | None) -> UntypedStorage:
        if nbytes > self.member.size - self.member.tell():
            raise DamagedError(f"it is truncated: there is no room for the {nbytes} bytes of {key}")
        return read_little_endian(self.member, nbytes, dtype)

    def _read_objects(self) -> None:
        objects = self.objects
        for key, location, kind in self._headers("storages"):
            (count,), start = self._integers(1), self.member.tell()
            objects[str(key)] = super().load(("storage", kind, str(key), location, count))
            self.member.seek(start + count * kind.dtype.itemsize)
        for key, root, offset, count in plain_value(self.member):
            objects[str(key)] = part_of(objects[str(root)], offset, count)
        for key, storage, kind in self._headers("tensors"):
            rank, _ = self._integers(2, "i")
            size, stride, (offset,) = (self._integers(count) for count in (rank, rank, 1))
            if rank:
                tensor = pickling._rebuild_tensor_v2(objects[str(storage)], offset, size, stride)
            else:  # There were no scalars yet: this is an empty tensor, which may have no storage.
                tensor = aten.empty((0,), dtype=kind.dtype, device="cpu")
            objects[str(key)] = tensor

    def load_with(self, unpickle: Callable[[IO[bytes], Storages], Any]) -> Any:
        try:
            self._read_objects()
        except (*MALFORMED, struct.error) as error:
            raise DamagedError(f"its tensors are truncated or malformed: {error!r}") from error
        self._open("pickle")
        return unpickle(io.BytesIO(self.member.read()), self)

    def load(self, record: Any) -> Any:
        match record:
            case (kind, _, _):  # a module's class, saved with its source text
                return kind
            case str() | int() if str(record) in self.objects:
                return self.objects[str(record)]
        raise DamagedError("it refers to a tensor that it lacks")
