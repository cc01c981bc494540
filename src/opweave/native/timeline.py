"""Where operators, kernels and labels note their times while a profile is being taken."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from time import perf_counter_ns
from typing import Any


class Span:
    """A named stretch of one thread's time. `end` is None until it is over."""

    # Pairs of a shape and a dtype, and whether they are in memory of their own.
    results: Any = ()
    allocates = False

    def __init__(
        self, name: str, kind: str, operands: Any, parent: Span | None, stack: list[str]
    ) -> None:
        self.name, self.kind, self.operands, self.parent = name, kind, operands, parent
        # The system's number for the thread, since trace viewers keep only 32 bits.
        self.thread, self.stack = threading.get_native_id(), stack
        self.end: int | None = None
        self.start = perf_counter_ns()

    def __enter__(self) -> Span:
        return self

    def __exit__(self, *_: object) -> None:
        self.end = perf_counter_ns()


def _callers() -> list[str]:
    """The frames outside opweave, innermost first."""
    return [
        f"{frame.f_code.co_filename}({line}): {frame.f_code.co_name}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if not str(frame.f_globals.get("__name__")).startswith("opweave.")
    ]


class _Latest(threading.local):
    span: Span | None = None


class Timeline:
    """The spans of all threads, in the order in which they started."""

    def __init__(self, keeps_shapes: bool, keeps_stacks: bool) -> None:
        self.keeps_shapes, self.keeps_stacks = keeps_shapes, keeps_stacks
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
        stack = _callers() if self.keeps_stacks else []
        span = self._latest.span = Span(name, kind, operands, self.innermost(), stack)
        self.spans.append(span)
        return span


# Set by `opweave.profiler`.
current: Timeline | None = None
# Nobody would read a child's spans, such as those of a data loader's workers.
os.register_at_fork(after_in_child=lambda: globals().update(current=None))


def start_label(name: str) -> Span | None:
    """Start a span with a name of the user's, if a profile is being taken."""
    line = current
    return None if line is None else line.span(name, "user_annotation")
