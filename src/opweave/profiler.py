"""The profiler's names. Labels are accepted, but opweave has no profiler: use Python's."""

from __future__ import annotations

import contextlib
import enum
from typing import Self

from opweave.core.unsupported import unsupported

__all__ = ["ProfilerActivity", "profile", "record_function", "schedule"]

profile = unsupported("profiler.profile")
schedule = unsupported("profiler.schedule")


class ProfilerActivity(enum.Enum):
    CPU = 0
    XPU = 1
    CUDA = 2


class record_function(contextlib.ContextDecorator):
    """Labels a block or a function. With no profiler to see the label, it does nothing."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None
