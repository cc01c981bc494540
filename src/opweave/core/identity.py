"""A mapping for keys whose `==` is not a truth value, such as tensors."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class IdentityMap(Generic[Value]):
    """Compares keys by identity, and forgets a key when nothing else refers to it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def get(self, key: Any) -> Value | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: Any, value: Value) -> None:
        entries, address = self._entries, id(key)
        entries[address] = weakref.ref(key, lambda _: entries.pop(address, None)), value
