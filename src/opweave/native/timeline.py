"""Where operators, kernels and labels note their times while a profile is being taken."""

from __future__ import annotations

import threading
from time import perf_counter_ns
from typing import Any


class Span:
    """A named stretch of one thread's time. `end` is None until it is over."""

    __slots__ = ("name", "kind", "operands", "parent", "thread", "start", "end")

    def __init__(self, name: str, kind: str, operands: Any, parent: Span | None) -> None:
        self.name, self.kind, self.operands, self.parent = name, kind, operands, parent
        self.thread = threading.get_ident()
        self.end: int | None = None
        self.start = perf_counter_ns()

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        self.end = perf_counter_ns()


class _Latest(threading.local):
    span: Span | None = None


class Timeline:
    """The spans of all threads, in the order in which they started."""

    def __init__(self, keeps_shapes: bool) -> None:
        self.keeps_shapes = keeps_shapes
        self.spans: list[Span] = []
        self._latest = _Latest()

    def innermost(self) -> Span | None:
        """The span that this thread is in."""
        span = self._latest.span
        while span is not None and span.end is not None:
            span = span.parent
        return span

    def span(self, name: str, kind: str, operands: Any = ()) -> Span:
        """Start a span, for a `with` block to end. `operands` are pairs of a shape and a dtype."""
        span = self._latest.span = Span(name, kind, operands, self.innermost())
        self.spans.append(span)
        return span


# Set by `opweave.profiler`.
current: Timeline | None = None
