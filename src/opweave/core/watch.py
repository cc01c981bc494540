"""Noticing every write to some memory, so that what was computed from it is not used again.

Version counters are not enough: `.data` has one of its own, and NumPy has none.
"""

from __future__ import annotations

import itertools
import weakref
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
        self.borrowers: set[Any] = set()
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
        loan = _Loan()
        loan.__array_struct__ = array.__array_struct__
        # No Python runs when it ends: a finalizer would swallow a `KeyboardInterrupt`.
        self.borrowers.add(weakref.ref(loan, self.borrowers.discard))
        self.changed()
        return np.asarray(loan)


class _Loan:
    __slots__ = ("__array_struct__", "__weakref__")
    __array_struct__: Any


# For memory that belongs to NumPy, another library or another process.
FOREIGN = Watch()
FOREIGN.borrowers.add("its owner")
