"""How capture gives up."""

from __future__ import annotations

from typing import NamedTuple


class Location(NamedTuple):
    filename: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.line} in {self.function}"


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


class Unsupported(RuntimeError):
    """A function that was compiled with `fullgraph=True` is not one graph."""
