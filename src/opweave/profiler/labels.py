"""`record_function`: a name of the user's for a stretch of time."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import Self

from opweave.native import timeline
from opweave.native.timeline import start_label as start_label


class record_function(ContextDecorator):
    """Labels a block or a function in profiles. Inside a compiled graph it does nothing."""

    def __init__(self, name: str, args: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a label must be a string, not {type(name).__name__}")
        self.name, self.args = name, args
        self._span: timeline.Span | None = None

    def _recreate_cm(self) -> Self:
        # A decorated function may call itself, or run in many threads.
        return type(self)(self.name, self.args)

    def __enter__(self) -> Self:
        self._span = start_label(self.name)
        return self

    def __exit__(self, *_: object) -> None:
        if self._span is not None:
            self._span.__exit__()
