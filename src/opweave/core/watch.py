"""Noticing every write to some memory, so that what was computed from it is not used again.

Version counters are not enough: `.data` has one of its own, and NumPy has none.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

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

    def lend(self) -> Loan:
        """Count a borrower for as long as the result lives."""
        loan = Loan()
        # No Python runs when it ends: a finalizer would swallow a `KeyboardInterrupt`.
        self.borrowers.add(weakref.ref(loan, self.borrowers.discard))
        self.changed()
        return loan


class Loan:
    """Held by whatever can write to some memory unseen."""

    __slots__ = ("__array_struct__", "__weakref__")
    __array_struct__: Any


class Address(int):
    """A pointer, which keeps its memory on loan. So do the pointers that are computed from it."""

    _loan: Loan

    @classmethod
    def under(cls, loan: Loan, value: int) -> Address:
        address = cls(value)
        address._loan = loan
        return address

    def _derived(self, value: Any) -> Any:
        return value if value is NotImplemented else self.under(self._loan, value)

    def __add__(self, other: int) -> int:
        return self._derived(super().__add__(other))

    __radd__ = __add__

    def __sub__(self, other: int) -> int:
        difference = super().__sub__(other)
        return difference if isinstance(other, Address) else self._derived(difference)

    def __and__(self, mask: int) -> int:
        return self._derived(super().__and__(mask))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


# For memory that belongs to NumPy, another library or another process.
FOREIGN = Watch()
FOREIGN.borrowers.add("its owner")
