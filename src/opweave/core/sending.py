"""Has `multiprocessing` send storages as shared memory. It loads when that package does."""

from __future__ import annotations

import warnings
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from opweave.core import dtypes, handover, writers
from opweave.core.shared_files import SharedFile
from opweave.core.storage import BYTE, UntypedStorage
from opweave.core.typed_storage import TypedStorage
from opweave.core.watch import FOREIGN

# Memory that arrives again, or comes back, gets the storage that it has here already.
_known: weakref.WeakValueDictionary[Any, UntypedStorage] = weakref.WeakValueDictionary()


def _send(storage: UntypedStorage) -> tuple[Any, ...]:
    if storage._bytes is None or not storage._nbytes:
        return storage.__reduce__()
    with writers.paused(storage):
        if storage._shared is None and storage._is_held():
            # An error would stay in a queue's thread, and leave the receiver waiting.
            warnings.warn(
                "a tensor is sent as a read-only copy, because a NumPy array, a DLPack consumer or "
                "a storage's slice holds its memory in place: call share_memory_() first",
                stacklevel=1,
            )
            return _read_only, (storage._bytes.tobytes(),)
        storage.share_memory_()
    assert storage._shared is not None
    file, start = storage._shared
    _known[file.identity(), start, storage._nbytes] = storage
    return _receive, (handover.offer(file), start, storage._nbytes)


def _read_only(data: bytes) -> UntypedStorage:
    return UntypedStorage._over(np.frombuffer(data, BYTE), len(data), resizable=False)


def _receive(ticket: handover.Ticket, start: int, nbytes: int) -> UntypedStorage:
    file = SharedFile(ticket.redeem())
    if (storage := _known.get(key := (file.identity(), start, nbytes))) is None:
        data = file.mapped(start, nbytes)
        storage = UntypedStorage._over(data, nbytes, resizable=False, watch=FOREIGN)
        storage._shared = file, start
        _known[key] = storage
    return storage


def _typed(storage: UntypedStorage, dtype: dtypes.dtype) -> TypedStorage:
    return TypedStorage(wrap_storage=storage, dtype=dtype)


ForkingPickler.register(UntypedStorage, _send)
ForkingPickler.register(TypedStorage, lambda typed: (_typed, (typed.untyped(), typed.dtype)))
