"""Which sizes and numbers a trace makes symbolic."""

from __future__ import annotations

import re
from typing import Any

from opweave.capture import marks
from opweave.capture.config import config
from opweave.capture.guards import Source
from opweave.core.symbolic import ShapeEnv
from opweave.core.tensor import Tensor
from opweave.nn.parameter import Parameter

_VARIES = object()
_INDEX = re.compile(r"\[\d+\]")
_FEWEST_KIN = 6


class History:
    """The numbers that earlier traces from one position saw. One that differs becomes a symbol."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._seen: dict[Any, Any] = {}
        # What sizes were before they changed. A new tensor with such a size was probably made from
        # the earlier input, as a cache is from a prompt, and will change too.
        self._outgrown: set[float] = set()
        self._trails: dict[Any, list[int]] = {}
        self._members: dict[Any, set[str]] = {}
        self._shared: dict[Any, Any] = {}

    def _varies(self, source: Source, part: Any, value: float) -> bool:
        dynamic = self._dynamic
        if dynamic is None and not (
            config.assume_static_by_default and config.automatic_dynamic_shapes
        ):
            dynamic = not config.assume_static_by_default
        if dynamic is False:
            return False
        is_size, key = type(part) is tuple, (source.path, part)
        if key not in self._seen and is_size and value in self._outgrown and not source.is_state:
            self._seen[key] = _VARIES
        elif (old := self._seen.setdefault(key, value)) != value:
            if is_size and old is not _VARIES and old > 1:
                self._outgrown.add(old)
            self._seen[key] = _VARIES
        return self._seen[key] is _VARIES or bool(dynamic and not source.is_state)

    def number(self, value: Any, source: Source, env: ShapeEnv) -> Any:
        is_fixed = config.specialize_int if type(value) is int else config.specialize_float
        if is_fixed or value - value != 0 or not self._varies(source, type(value), value):
            return value
        return env.create_size(value, min=None) if type(value) is int else env.create_float(value)

    def sizes(self, tensor: Tensor, source: Source, env: ShapeEnv) -> list[Any]:
        marked = marks.dimensions.get(tensor) or {}
        sizes: list[Any] = list(tensor._shape)
        for dim, size in enumerate(tensor._shape):
            if dim in marked:
                if (bounds := marked[dim]) is not None:
                    sizes[dim] = env.create_size(size, None, *bounds)
            elif type(tensor) is not Parameter:
                kin = self._kin(source.path, (len(sizes), dim), size)
                if self._varies(source, (len(sizes), dim), size):
                    sizes[dim] = self._symbol(size, kin, env)
        return sizes

    def _kin(self, path: str, part: Any, size: int) -> Any:
        """What a size has in common with many others that have always had the same values.

        Such are the lengths of a cache's layers. One symbol for all of them keeps each call cheap.
        """
        if "[" not in path:
            return None
        trail = self._trails.setdefault((path, part), [])
        trail += [size] * (trail[-1:] != [size])
        pattern = _INDEX.sub("[]", path), part
        self._members.setdefault((pattern, *trail), set()).add(path)
        is_many = len(self._members.get((pattern, *trail[:-1]), ())) >= _FEWEST_KIN
        is_many |= len(trail) == 1 and size in self._outgrown
        return (pattern, *trail) if is_many else None

    def _symbol(self, size: int, kin: Any, env: ShapeEnv) -> Any:
        if kin is None:
            return env.create_size(size)
        if kin not in self._shared or self._shared[kin].node.shape_env is not env:
            self._shared[kin] = env.create_size(size)
        return self._shared[kin]
