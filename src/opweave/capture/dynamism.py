"""Which sizes and numbers a trace makes symbolic."""

from __future__ import annotations

from typing import Any

from opweave.capture import marks
from opweave.capture.guards import Source
from opweave.core.symbolic import ShapeEnv
from opweave.core.tensor import Tensor
from opweave.nn.parameter import Parameter

_VARIES = object()


class History:
    """The numbers that earlier traces from one position saw. One that differs becomes a symbol."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._seen: dict[Any, Any] = {}

    def _varies(self, source: Source, part: Any, value: float) -> bool:
        if self._dynamic is False:
            return False
        if self._seen.setdefault(key := (source.path, part), value) != value:
            self._seen[key] = _VARIES
        return self._seen[key] is _VARIES or bool(self._dynamic and not source.is_state)

    def number(self, value: Any, source: Source, env: ShapeEnv) -> Any:
        if value - value != 0 or not self._varies(source, type(value), value):
            return value
        return env.create_size(value, min=None) if type(value) is int else env.create_float(value)

    def sizes(self, tensor: Tensor, source: Source, env: ShapeEnv) -> list[Any]:
        marked = marks.dimensions.get(tensor) or {}
        sizes: list[Any] = list(tensor._shape)
        for dim, size in enumerate(tensor._shape):
            if dim in marked:
                if (bounds := marked[dim]) is not None:
                    sizes[dim] = env.create_size(size, None, *bounds)
            elif type(tensor) is not Parameter and self._varies(source, (len(sizes), dim), size):
                sizes[dim] = env.create_size(size)
        return sizes
