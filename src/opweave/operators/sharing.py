"""Tensors whose memory is shared between processes."""

from __future__ import annotations

import gc
import importlib
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

from opweave.core.dispatch.public import tensor_method
from opweave.core.storage import BYTE, UntypedStorage
from opweave.core.tensor import Tensor
from opweave.core.watch import FOREIGN
from opweave.operators.resizing import follow_storage

# The open file behind each shared storage.
_descriptors: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("opweave")
    with importlib.import_module("tempfile").TemporaryFile() as file:
        return os.dup(file.fileno())


def _reduction() -> Any:
    return importlib.import_module("multiprocessing.reduction")


def _attach(storage: UntypedStorage, descriptor: int) -> None:
    """Make an open file the storage's bytes."""
    storage._bytes = np.frombuffer(mmap.mmap(descriptor, 0), BYTE, storage._nbytes)
    storage._note_write()
    storage._resizable, storage._watch = False, FOREIGN
    _descriptors[storage] = descriptor
    weakref.finalize(storage, os.close, descriptor)
    _reduction().ForkingPickler.register(UntypedStorage, _send)


def _send(storage: UntypedStorage) -> Any:
    if (descriptor := _descriptors.get(storage)) is None:
        return storage.__reduce__()
    return _receive, (_reduction().DupFd(descriptor), storage._nbytes)


def _receive(handle: Any, nbytes: int) -> UntypedStorage:
    storage = UntypedStorage._over(None, nbytes)
    _attach(storage, handle.detach())
    return storage


@tensor_method
def share_memory_(self: Tensor) -> Tensor:
    """Move the storage to memory that forks, and receivers through `multiprocessing`, share."""
    storage = self.untyped_storage()
    if storage._bytes is None:
        raise RuntimeError(f"a {self.device} tensor has no memory to share")
    if not self.is_shared():
        descriptor = _nameless_file()
        try:
            # Unlike a write to a mapping, this raises an error if the memory runs out.
            with open(descriptor, "wb", closefd=False) as file:
                file.write(storage._bytes.data if storage._nbytes else b"\0")
            _attach(storage, descriptor)
        except OSError:
            os.close(descriptor)
            raise
        is_alone = sys.getrefcount(storage) <= 3
        follow_storage(storage, [self] if is_alone else gc.get_referrers(storage))
    return self


@tensor_method
def is_shared(self: Tensor) -> bool:
    """Whether other processes can see writes to this tensor."""
    storage = self.untyped_storage()
    return storage in _descriptors or storage.filename is not None
