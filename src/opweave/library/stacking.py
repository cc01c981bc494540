"""Entries of the dispatcher's tables that can be withdrawn, in any order."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from opweave.native.locks import awaited_lock

_ABSENT = object()
# Reentrant, because the collector may destroy a library while another is registering.
_lock = awaited_lock()


class Entry:
    """Puts a value in a table. Withdrawing it uncovers the latest value that still stands."""

    def __init__(
        self, table: dict[Any, Any], key: Hashable, value: Any, refresh: Callable[[], None]
    ) -> None:
        self.table, self.key, self.value, self.refresh = table, key, value, refresh
        with _lock:
            self.covered = table.get(key, _ABSENT)
            _stacks.setdefault((id(table), key), []).append(self)
            table[key] = value
        refresh()

    def withdraw(self) -> None:
        with _lock:
            stack = _stacks[id(self.table), self.key]
            index = stack.index(self)
            del stack[index]
            if index < len(stack):
                stack[index].covered = self.covered
            elif self.covered is _ABSENT:
                del self.table[self.key]
            else:
                self.table[self.key] = self.covered
            if not stack:
                del _stacks[id(self.table), self.key]
        self.refresh()


_stacks: dict[tuple[int, Hashable], list[Entry]] = {}


def is_taken(table: dict[Any, Any], key: Hashable) -> bool:
    """Whether a library, rather than opweave itself, has filled this place."""
    return (id(table), key) in _stacks
