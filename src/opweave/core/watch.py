"""Noticing every write to some memory, so that what was computed from it is not used again.

Version counters are not enough: `.data` has one of its own, and NumPy has none.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

_EXTENSION_TYPE = 2  # such as bfloat16, which the array interface has no name for
_stamps = itertools.count()


class Watch:
    """Shared by the storages on one piece of memory.

    No two states of any memory have the same `stamp`. While there are `borrowers`, which can write
    unseen, it means nothing. The `listeners` are called, and forgotten, at the next change.
    """

    __slots__ = ("stamp", "borrowers", "listeners")

    def __init__(self) -> None:
        self.stamp = next(_stamps)
        self.borrowers: set[int] = set()
        self.listeners: dict[int, Callable[[], None]] = {}

    def changed(self) -> None:
        self.stamp = next(_stamps)
        if self.listeners:
            listeners, self.listeners = self.listeners, {}
            for listener in list(listeners.values()):
                listener()

    def lend(self, array: np.ndarray) -> np.ndarray:
        """A view of `array` that counts as a borrower until it and all views of it are gone."""
        if array.dtype.isbuiltin == _EXTENSION_TYPE:
            return self.lend(array.view(f"u{array.itemsize}")).view(array.dtype)
        view = np.asarray(_Loan(self, array))
        self.changed()
        return view


class _Loan:
    __slots__ = ("watch", "__array_struct__")

    def __init__(self, watch: Watch, array: np.ndarray) -> None:
        self.watch = watch
        self.__array_struct__: Any = array.__array_struct__
        watch.borrowers.add(id(self))

    def __del__(self) -> None:
        self.watch.borrowers.discard(id(self))


# For memory that belongs to NumPy, another library or another process.
FOREIGN = Watch()
FOREIGN.borrowers.add(0)
