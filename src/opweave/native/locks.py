"""Locks that a fork cannot leave held.

A child has only the thread that forked. Whatever the others held stays held, unless the fork
waits for it or the child renews it. Every lock in opweave comes from here.
"""

from __future__ import annotations

import _imp
import importlib
import logging  # noqa: F401  # hooks run latest first, and ours must wait before its lock is taken
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, overload

Result = TypeVar("Result")

# A holder may be waiting for the thread that forks. Then the child gets its lock renewed.
_PATIENCE_SECONDS = 20.0
_RETRY_SECONDS = 0.02
# What opweave may be importing at its first use of something, beside the standard library.
_LAZY_PACKAGES = ("opweave", "torch", "numpy", "llvmlite", "platformdirs", "scipy")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: list[threading.RLock] = []


def renewed_lock() -> threading.RLock:
    """A lock that is free in a child. Its holder must keep shared state valid at every moment."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def awaited_lock() -> threading.RLock:
    """A lock for the life of the process that a fork waits for."""
    lock = renewed_lock()
    _awaited.append(lock)
    return lock


_blas_gate = renewed_lock()
_threads_in_blas: set[int] = set()


@contextmanager
def using_blas() -> Iterator[None]:
    """Make a fork wait for the block, which many threads may be in. It also decorates.

    OpenBLAS stops its threads at a fork, and a call that is under way then never returns.
    """
    thread = threading.get_ident()
    if thread in _threads_in_blas:
        yield
        return
    try:
        with _blas_gate:
            _threads_in_blas.add(thread)
        yield
    finally:
        _threads_in_blas.discard(thread)


def _is_another_thread_importing() -> bool:
    """Whether a child would find a module half made, and its import lock held for ever."""
    in_progress = dict(getattr(getattr(importlib, "_bootstrap", None), "_module_locks", {}))
    for name, reference in in_progress.items():
        package, lock = name.partition(".")[0], reference()
        is_needed = package in _LAZY_PACKAGES or package in sys.stdlib_module_names
        if is_needed and lock is not None and lock.owner != threading.get_ident():
            return True
    return False


class _Fork(threading.local):
    def __init__(self) -> None:
        self.releases: list[Callable[[], None]] = []

    def _take_all(self) -> bool:
        _imp.acquire_lock()  # no import starts while this is held
        self.releases.append(_imp.release_lock)
        for lock in _awaited:
            if not lock.acquire(timeout=_RETRY_SECONDS):
                return False
            self.releases.append(lock.release)
        return not _is_another_thread_importing()

    def prepare(self) -> None:
        _blas_gate.acquire()
        self.releases.append(_blas_gate.release)
        while _threads_in_blas - {threading.get_ident()}:
            time.sleep(_RETRY_SECONDS / 4)
        # Other threads nest these locks in any order, so it holds all of them or none.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._take_all() and time.monotonic() < deadline:
            self.release(keep=1)
            time.sleep(_RETRY_SECONDS / 4)

    def release(self, keep: int = 0) -> None:
        while len(self.releases) > keep:
            self.releases.pop()()

    def start_child(self) -> None:
        self.release()
        for lock in list(_locks):
            if lock.acquire(False):
                lock.release()
            else:
                lock._at_fork_reinit()


_fork = _Fork()
os.register_at_fork(
    before=_fork.prepare, after_in_parent=_fork.release, after_in_child=_fork.start_child
)


class cached_property(Generic[Result]):
    """Like that of `functools`, without the lock that all instances share in Python 3.11."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> cached_property[Result]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Result: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._compute(instance))
