"""Reads what a shared library needs from others, without loading it."""

from __future__ import annotations

import os
import struct
from typing import BinaryIO, NamedTuple

# 64-bit and little-endian, as on every platform that opweave runs on.
_MAGIC = b"\x7fELF\x02\x01"
_DYNAMIC, _DYNAMIC_SYMBOLS, _NEEDED = 6, 11, 1
_LONGEST_NAME = 4096


class _Section(NamedTuple):
    kind: int
    offset: int
    size: int
    strings: int


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    # The loader would crash on the pages that a truncated file lacks.
    if offset + size > os.fstat(file.fileno()).st_size:
        raise ValueError("it is truncated")
    file.seek(offset)
    return file.read(size)


def _requirements(file: BinaryIO) -> list[str]:
    start, count = struct.unpack("<40xQ12xH2x", _read(file, 0, 64))
    table = struct.iter_unpack("<4xI16xQQI20x", _read(file, start, count * 64))
    sections, names = [*map(_Section._make, table)], []
    for section in sections:
        if section.kind not in (_DYNAMIC, _DYNAMIC_SYMBOLS):
            continue
        data, strings = _read(file, section.offset, section.size), sections[section.strings]
        if section.kind == _DYNAMIC:
            places = [at for tag, at in struct.iter_unpack("<qQ", data) if tag == _NEEDED]
        else:
            places = [at for at, home in struct.iter_unpack("<I2xH16x", data) if not home]
        text = _read(file, strings.offset, strings.size)
        names += [text[at : at + _LONGEST_NAME].partition(b"\0")[0] for at in places]
    return [name.decode(errors="replace") for name in names if name]


def requirements(path: str) -> list[str]:
    """The libraries and undefined symbols of an ELF file. A file of another format has none."""
    with open(path, "rb") as file:
        try:
            return _requirements(file) if file.read(len(_MAGIC)) == _MAGIC else []
        except (ValueError, IndexError, struct.error) as error:
            raise OSError(f"{path} is a damaged shared library: {error}") from None
