"""How capture gives up."""

from __future__ import annotations

import linecache
import traceback
from inspect import CO_VARARGS
from types import FrameType
from typing import NamedTuple


class Location(NamedTuple):
    filename: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.line} in {self.function}"


def describe(location: Location) -> str:
    text = linecache.getline(location.filename, location.line).strip()
    return f"  at {location}" + f"\n    {text}" * bool(text)


def is_interrupt(error: BaseException) -> bool:
    """Whether an error came from outside the code that was running, as an alarm's does.

    Such an error would not come again, so it must never be taken as a reason to fall back. A
    signal's handler is known by its argument: the frame that it interrupts.
    """
    if not isinstance(error, Exception | GeneratorExit):
        return True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
        for value in map(frame.f_locals.get, code.co_varnames[:count]):
            if FrameType in map(type, value if type(value) is tuple else (value,)):
                return True
    return False


class Break(BaseException):
    """The current instruction can't be traced. Not an `Exception`, so no handler of the user's
    sees it.

    `step` asks for an earlier instruction to be run in Python instead. A `routine` break only
    follows from an earlier one, as when a loop goes on.
    """

    def __init__(self, reason: str, *, step: int | None = None, routine: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.step, self.routine = reason, step, routine
        self.location: Location | None = None
        # An error that only the trace has seen. If Python does not raise one, that was our bug.
        self.suspect: Exception | None = None
        self.skips_frame = False  # whether it is for a function whose callees are to be compiled


class Unsupported(RuntimeError):
    """A function that was compiled with `fullgraph=True` is not one graph."""


class RecompileError(RuntimeError):
    """A call needs a new graph, which a stance or a setting forbids."""


class FailOnRecompileLimitHit(Unsupported):
    """A function has reached the recompile limit, and may not run eagerly."""


class BackendCompilerFailed(RuntimeError):
    """A backend raised `inner_exception` when it was given a graph."""

    def __init__(self, message: str, inner_exception: Exception | None = None) -> None:
        super().__init__(message)
        self.inner_exception = inner_exception
