"""Checkpoints that are mapped into memory, which must outlive a write to their file."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from typing import IO

import numpy as np

from opweave.core.storage import BYTE, UntypedStorage

_MAP_FIXED = 0x10
_files: weakref.WeakKeyDictionary[mmap.mmap, os.stat_result] = weakref.WeakKeyDictionary()


def private_view(file: IO[bytes]) -> UntypedStorage:
    """The whole file as a storage, whose writes don't reach the disk."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    _files[mapping] = os.fstat(file.fileno())
    return UntypedStorage._over(np.frombuffer(mapping, BYTE), len(mapping), resizable=False)


def _move(mapping: mmap.mmap, folder: str) -> None:
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype = ctypes.c_void_p
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    address = np.frombuffer(mapping, BYTE).ctypes.data
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    with tempfile.TemporaryFile(dir=folder) as copy:
        copy.write(mapping)
        copy.flush()
        if map_at(address, len(mapping), access, flags, copy.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), "can't move a mapped checkpoint off its file")


def detach(file: os.stat_result, folder: str) -> None:
    """Move the views of a file onto nameless copies in `folder`, at the same addresses.

    Otherwise a write to the file would change their tensors, and shortening it would be fatal.
    """
    for mapping, mapped in list(_files.items()):
        if os.path.samestat(mapped, file):
            _move(mapping, folder)
            del _files[mapping]
