"""A mapping for keys whose `==` is not a truth value, such as tensors."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Link(weakref.ref[Any]):
    """A weak reference of opweave's own, which equals only itself."""

    __slots__ = ()
    __eq__, __hash__ = object.__eq__, object.__hash__


class IdentityMap(Generic[Value]):
    """Compares keys by identity, and forgets a key when nothing else refers to it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Link, Value]] = {}

    def get(self, key: Any) -> Value | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: Any, value: Value) -> None:
        entries, address = self._entries, id(key)
        entries[address] = Link(key, lambda _: entries.pop(address, None)), value
