"""Has results written straight to where a copy would have put them, such as into a join."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from opweave.compiler.ir import Buffer, Function, Launch, Loop, Ref, buffer_of
from opweave.compiler.layouts import translated
from opweave.kernels.fused import Apply


def _relocated(window: Ref, source: Ref, target: Ref) -> Ref | None:
    """Where a window on `source` is after the copy, if its rows can be written there as fast."""
    if (moved := translated(window, source, target)) is None:
        return None
    steps = zip(window.shape, window.strides, moved.strides, strict=True)
    return moved if all(size == 1 or old != 1 or new == 1 for size, old, new in steps) else None


def _nbytes(value: Ref | Buffer) -> int:
    return value.numel * value.dtype.itemsize if isinstance(value, Ref) else 0


def _can_move(writers: list[tuple[Any, Ref]]) -> bool:
    def takes_any_strides(item: Any) -> bool:
        if isinstance(item, Loop):
            # A lone formula will be fused with the copy.
            return len(writers) > 1 and isinstance(item.term, Apply)
        return isinstance(item, Launch) and item.writes_any_strides

    return bool(writers) and all(takes_any_strides(item) for item, _ in writers)


def _move(item: Loop | Launch, old: Ref, new: Ref) -> None:
    if isinstance(item, Loop):
        item.out = new
    else:
        item.arguments = [new if each is old else each for each in item.arguments]
        item.writes = [new if each is old else each for each in item.writes]


def drop_copies(function: Function) -> None:
    uses, dropped = function.uses(), set()
    writers: dict[Buffer, list[tuple[Any, Any]]] = defaultdict(list)
    # Writes that overlap must keep their order, and an input starts out written in full.
    written = Counter({x.buffer: x.buffer.nbytes for x in function.inputs if type(x) is Ref})
    for item in function.body:
        for each in item.writes:
            writers[buffer_of(each)].append((item, each))
            written[buffer_of(each)] += _nbytes(each)
    for copy in reversed(function.body):
        if not isinstance(copy, Loop) or copy.name != "copy":
            continue
        source, target = copy.reads[0], copy.out
        if len(uses[source.buffer]) > 1 or source.shape != target.shape or not source.fills_buffer:
            continue
        earlier = [each for each in writers[source.buffer] if each[0] not in dropped]
        if any(written[x] != x.nbytes for x in (source.buffer, target.buffer)):
            continue
        if not _can_move(earlier):
            continue
        places = [_relocated(each, source, target) for _, each in earlier]
        if all(places):
            dropped.add(copy)
            for (item, old), new in zip(earlier, filter(None, places), strict=True):
                _move(item, old, new)
                writers[target.buffer].append((item, new))
    function.body = [item for item in function.body if item not in dropped]
