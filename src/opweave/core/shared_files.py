"""The open files through which processes share memory."""

from __future__ import annotations

import importlib
import mmap
import os
import resource
import weakref
from contextlib import suppress

import numpy as np


def _keep_descriptors_free(used: int) -> None:
    """Each shared storage takes two, and the usual soft limit is about a thousand."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * used:
        with suppress(ValueError):  # the system may allow less than the hard limit says
            wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("opweave")
    with importlib.import_module("tempfile").TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedFile:
    """Takes over a descriptor. The system frees a nameless file when no process has it open."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # A queue may still send it while the interpreter exits.
        weakref.finalize(self, os.close, descriptor).atexit = False
        _keep_descriptors_free(descriptor)

    @classmethod
    def holding(cls, data: np.ndarray) -> SharedFile:
        """A nameless file with a copy of some bytes."""
        shared = cls(_nameless_file())
        # Unlike a write to a mapping, this raises an error if the memory runs out.
        with open(shared.descriptor, "wb", closefd=False) as file:
            file.write(data.data)
        return shared

    def identity(self) -> tuple[int, int]:
        """The same in every process that has this file."""
        status = os.fstat(self.descriptor)
        return status.st_dev, status.st_ino

    def mapped(self, start: int, nbytes: int) -> np.ndarray:
        if not nbytes:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(self.descriptor, start + nbytes), np.uint8, nbytes, start)
