"""One storage in the format before PyTorch 1.6, which is how plain pickles hold a storage.

`serialization.stream` reads and writes the whole format.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from opweave.core.storage import Array

MAGIC, VERSION = 0x1950A86A20F9469CFC6C, 1001
_MACHINE = {
    "protocol_version": VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
HEADER = b"".join([pickle.dumps(each, 2) for each in (MAGIC, VERSION, _MACHINE)])
_KEYS = pickle.dumps(["0"], 2)


def encode(kind: str, count: int, data: Array) -> bytes:
    """`kind` names the storage's class, and `data` has the bytes of its `count` elements."""
    length = count.to_bytes(8, "little")
    # The persistent id ("storage", torch.<kind>, "0", "cpu", count, None).
    reference = b"\x80\x02(X\7\0\0\0storagectorch\n%b\nX\1\0\0\0%bX\3\0\0\0cpu\x8a\x08%bNtQ."
    return b"".join([HEADER, reference % (kind.encode(), b"0", length), _KEYS, length, data.data])


class _Reference(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> str:
        return name

    def persistent_load(self, record: tuple[Any, ...]) -> str:
        return record[1]


def decode(stream: bytes) -> tuple[str, int, bytearray]:
    """The arguments of `encode`, from its result or from PyTorch's."""
    file = io.BytesIO(stream)
    magic, _, _, kind, _ = (_Reference(file).load() for _ in range(5))
    if magic != MAGIC or type(kind) is not str:
        raise pickle.UnpicklingError("these bytes are not a saved storage")
    count = int.from_bytes(file.read(8), "little")
    return kind, count, bytearray(memoryview(stream)[file.tell() :])
