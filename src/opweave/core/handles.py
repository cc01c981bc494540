"""Handles that undo the registration of a hook."""

from __future__ import annotations

import itertools
from typing import Any, Self

_ids = itertools.count()


class RemovableHandle:
    """`remove()`, or leaving a `with` block, takes the key `id` out of the given tables."""

    def __init__(self, hooks_dict: dict[int, Any], *, extra_dict: Any = None) -> None:
        extras = extra_dict if isinstance(extra_dict, list) else [extra_dict]
        self._tables = [table for table in (hooks_dict, *extras) if table is not None]
        self.id = next(_ids)

    @classmethod
    def add(cls, table: dict[int, Any], hook: Any) -> Self:
        handle = cls(table)
        table[handle.id] = hook
        return handle

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
