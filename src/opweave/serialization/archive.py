"""The zip format: a folder with the pickle `data.pkl`, and a file in `data` for each storage."""

from __future__ import annotations

import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

from opweave.core import dtypes
from opweave.core.storage import BYTE, UntypedStorage, allocate
from opweave.operators import pickling
from opweave.serialization import mappings
from opweave.serialization.files import Sink
from opweave.serialization.pickler import Contents
from opweave.serialization.reading import DamagedError, Window, end_of, read_into
from opweave.serialization.storages import MapLocation, Storages, swap_bytes

SIGNATURE = b"PK\x03\x04"
_FOLDER = "archive"
_ALIGNMENT = 64  # of each record's data, so that a mapped file serves as the tensors' memory
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # ends with the lengths of the name and the extra field
_ZIP64_FIELD = 20
_END_SIGNATURE = b"PK\x05\x06"
_END = struct.Struct("<4s8xIIH")  # the directory's size and offset, and the length of a comment
_ZIP64_LOCATOR = struct.Struct("<4s4xQ")  # and then a count of disks
_ZIP64_END = 76  # the record that the locator points to, and the locator
_TAIL = _ZIP64_LOCATOR.size + 4 + _END.size
_PIECE = 1 << 19  # stays in the cache between its copy, its sum and its write
_DEFLATE_LIMIT = 1032  # the greatest ratio that the method can reach


def write(sink: Sink, pickled: bytes, contents: Contents) -> None:
    records: dict[str, Any] = {
        "data.pkl": pickled,
        "byteorder": sys.byteorder.encode(),
        **{f"data/{key}": data.data for key, (data, _) in contents.items()},
        "version": b"3\n",
    }
    with zipfile.ZipFile(sink, "w") as archive:  # type: ignore[call-overload]
        for name, data in records.items():
            entry, is_large = zipfile.ZipInfo(f"{_FOLDER}/{name}"), len(data) > 1 << 30
            header = _LOCAL_HEADER.size + len(entry.filename) + 4 + is_large * _ZIP64_FIELD
            padding = -(sink.tell() + header) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=is_large) as record:
                for start in range(0, len(data), _PIECE):
                    # A copy, so that what is summed is what is written, whoever changes the data.
                    record.write(bytes(data[start : start + _PIECE]))


def _ends_archive(tail: bytes, position: int) -> bool:
    """Whether `tail` closes a zip archive that starts `position` bytes before its end."""
    if len(tail) < _END.size:
        return False
    signature, size, offset, _ = _END.unpack(tail[-_END.size :])
    position -= _END.size
    locator = _ZIP64_LOCATOR.pack(b"PK\x06\x07", max(position - _ZIP64_END, 0))
    is_zip64 = tail[: -_END.size].endswith(locator + tail[-_END.size - 4 : -_END.size])
    return signature == _END_SIGNATURE and (is_zip64 or offset + size == position)


def _length(rest: Window) -> int:
    """That of the archive at the start. A zip reader looks at the end, and would find the last."""
    rest.seek(max(rest.size - _TAIL, 0))
    if _ends_archive(rest.read(), rest.size):
        return rest.size
    text, position = b"", rest.seek(0)
    while piece := rest.read(_PIECE):
        text, position, found = text[-_TAIL:] + piece, position + len(piece), -1
        while (found := text.find(_END_SIGNATURE, found + 1)) >= 0:
            stop = found + _END.size
            end = position - len(text) + stop
            if end <= position and _ends_archive(text[max(stop - _TAIL, 0) : stop], end):
                return min(end + _END.unpack(text[found:stop])[-1], rest.size)
    return rest.size


class Archive(Storages):
    """An open checkpoint. If it `is_mapped`, storages are views of its file."""

    def __init__(self, file: IO[bytes], map_location: MapLocation, is_mapped: bool) -> None:
        super().__init__(map_location)
        start = file.tell()
        self.size = _length(Window(file, start, end_of(file) - start))
        self.file = Window(file, start, self.size)
        try:
            self.zip = zipfile.ZipFile(self.file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise DamagedError(
                f"it is truncated or damaged: its {self.size} bytes start a zip archive, but the "
                f"directory that should end it is unreadable ({error})"
            ) from None
        if min((each.header_offset for each in self.zip.infolist()), default=0) > 0:
            raise DamagedError("it is truncated, and another archive follows it")
        listed = self.zip.namelist()
        pickles = [name for name in listed if name.partition("/")[2] == "data.pkl"]
        if not pickles:
            raise DamagedError(f"it is a zip archive without a data.pkl: it holds {listed[:3]}")
        folder = pickles[0].removesuffix("data.pkl")
        self.entries = {each.filename.removeprefix(folder): each for each in self.zip.infolist()}
        if "constants.pkl" in self.entries:
            raise DamagedError("it is a TorchScript program, which opweave can't run")
        self.mapping = mappings.private_view(file) if is_mapped else None
        order = self._text("byteorder") if "byteorder" in self.entries else b"little"
        if order not in (b"little", b"big"):
            raise DamagedError(f"its byte order is {order[:16]!r}")
        self.is_foreign = order.decode() != sys.byteorder
        self.unswapped: set[UntypedStorage] = set()

    def load_with(self, unpickle: Callable[[IO[bytes], Storages], Any]) -> Any:
        result = unpickle(io.BytesIO(self._text("data.pkl")), self)
        self.file.seek(self.size)
        return result

    def _text(self, name: str) -> bytes:
        return self._record(name)._data().tobytes()

    def _data_start(self, entry: zipfile.ZipInfo) -> int:
        if 0 <= entry.header_offset <= self.size - _LOCAL_HEADER.size:
            self.file.seek(entry.header_offset)
            signature, *lengths = _LOCAL_HEADER.unpack(self.file.read(_LOCAL_HEADER.size))
            start: int = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if signature == SIGNATURE and start + entry.compress_size <= self.size:
                return start
        raise DamagedError(f"it is damaged: {entry.filename!r} is not where the directory says")

    def _record(self, name: str) -> UntypedStorage:
        entry = self.entries[name]
        start, nbytes = self._data_start(entry), entry.file_size
        is_plain = entry.compress_type == zipfile.ZIP_STORED
        if entry.flag_bits & 1 or not (is_plain or entry.compress_type == zipfile.ZIP_DEFLATED):
            raise DamagedError(f"{name!r} is encrypted, or compressed by an unusual method")
        if nbytes > entry.compress_size * (1 if is_plain else _DEFLATE_LIMIT):
            raise DamagedError(f"{name!r} claims {nbytes} bytes, more than the file holds")
        if is_plain and self.mapping is not None:
            return self.mapping[start : start + nbytes]
        data = allocate((nbytes,), BYTE)
        if is_plain:
            self.file.seek(start)
            read_into(self.file, data)
            # PyTorch can be told to leave the checksums out.
            if entry.CRC and zlib.crc32(data.data) != entry.CRC:
                raise DamagedError(f"it is damaged: {name!r} does not match its checksum")
        else:
            try:
                with self.zip.open(entry) as packed:
                    read_into(packed, data)
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise DamagedError(f"it is damaged: {name!r} does not unpack ({error})") from None
        return UntypedStorage._over(data, nbytes)

    def read(self, key: str, nbytes: int, dtype: dtypes.dtype | None) -> UntypedStorage:
        if (entry := self.entries.get(f"data/{key}")) is None:
            raise DamagedError(f"storage {key!r} is missing from it")
        if nbytes > entry.file_size:
            raise DamagedError(f"storage {key!r} needs {nbytes} bytes, but has {entry.file_size}")
        storage = self._record(f"data/{key}")
        if self.is_foreign and dtype in (None, dtypes.uint8):
            self.unswapped.add(storage)
        elif self.is_foreign and dtype is not None:
            swap_bytes(storage._data(), dtype)
        return storage

    def adapt(self, value: Any) -> Any:
        def swapping(storage: Any, *args: Any) -> Any:
            # The element size of a storage of bytes is first known here.
            tensor = value(storage, *args)
            if (untyped := storage.untyped()) in self.unswapped:
                self.unswapped.remove(untyped)
                swap_bytes(untyped._data(), tensor.dtype)
            return tensor

        return swapping if self.is_foreign and value is pickling._rebuild_tensor_v3 else value
