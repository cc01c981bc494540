"""Handles that undo the registration of a hook."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import Any, Self

_ids = itertools.count()


class RemovableHandle:
    """`remove()`, or leaving a `with` block, takes the key `id` out of the given tables."""

    def __init__(self, hooks_dict: dict[int, Any], *, extra_dict: Any = None) -> None:
        extras = extra_dict if isinstance(extra_dict, list) else [extra_dict]
        self._tables = [table for table in (hooks_dict, *extras) if table is not None]
        self.id = next(_ids)
        while self.id in hooks_dict:  # An unpickled table has another process's keys.
            self.id = next(_ids)

    @classmethod
    def add(cls, table: dict[int, Any], hook: Any) -> Self:
        handle = cls(table)
        table[handle.id] = hook
        return handle

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self.id, None)

    def __getstate__(self) -> tuple[Any, ...]:
        # PyTorch refers to the tables weakly, which a plain dict does not allow.
        first, *extras = (OrderedDict(t) if type(t) is dict else t for t in self._tables)
        return first, self.id, tuple(extras)

    def __setstate__(self, state: tuple[Any, ...] | dict[str, Any]) -> None:
        if isinstance(state, dict):  # from opweave 0.1
            vars(self).update(state)
        else:
            first, self.id, *later = state  # Older pickles have no further tables.
            extras = later[0] if later and isinstance(later[0], tuple) else later
            self._tables = [table for table in (first, *extras) if table is not None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
