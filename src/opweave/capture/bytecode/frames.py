"""Decoded code, and a frame that is partway through it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from opweave.capture.errors import Location

_LIBRARIES = sys.stdlib_module_names | {"numpy", "opweave"}


class Marker:
    """A value that no program has."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


# An unbound local, the filler beside a callable on the stack, and whatever is absent.
NULL: Any = Marker("NULL")
# What an instruction answers to leave its frame, with the value on top of the stack.
RETURN, YIELD = Marker("RETURN"), Marker("YIELD")


class Handler(NamedTuple):
    """Where an exception goes, and how much of the stack stays."""

    target: int
    depth: int
    pushes_position: bool


class Instruction(NamedTuple):
    run: Callable[..., Any]
    argument: Any
    name: str
    line: int
    handler: Handler | None


class Code:
    """A code object whose jumps lead to indices of `instructions`."""

    def __init__(self, code: CodeType, instructions: list[Instruction], clauses: Any) -> None:
        self.code, self.instructions = code, instructions
        # By handler, if it is that simple: the names that it catches, and its `RERAISE`.
        self.clauses: dict[int, tuple[list[str], int] | None] = clauses
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.slot_names = (*code.co_varnames, *cells, *code.co_freevars)


class Unread:
    """A local of a resumed frame. It is guarded only if the code loads it."""

    __slots__ = ("value", "source")

    def __init__(self, value: Any, source: Any) -> None:
        self.value, self.source = value, source


class Frame:
    __slots__ = ("code", "globals", "slots", "stack", "next", "born")

    def __init__(
        self, code: Code, globals: dict[str, Any], slots: list[Any], stack: list[Any], next: int
    ) -> None:
        self.code, self.globals = code, globals
        self.slots, self.stack, self.next = slots, stack, next
        # The step of the current trace that called it.
        self.born: int | None = None

    @property
    def current(self) -> Instruction:
        """The instruction that was started last."""
        return self.code.instructions[max(self.next - 1, 0)]

    @property
    def location(self) -> Location:
        return Location(self.code.code.co_filename, self.current.line, self.code.code.co_name)

    @property
    def module(self) -> str:
        return str(self.globals.get("__name__"))

    @property
    def is_library(self) -> bool:
        """Whether its code is not the user's, so that its lines would tell them nothing."""
        return self.module.partition(".")[0] in _LIBRARIES

    def protection(self, ignored: frozenset[str] = frozenset()) -> str | None:
        """What would see an error of the current instruction first: "with", "try" or nothing.

        A `try` that catches only the `ignored` built-in classes does not count.
        """
        handler, instructions = self.current.handler, self.code.instructions
        while handler and (found := self.code.clauses[handler.target]):
            if not ignored.issuperset(found[0]) or any(name in self.globals for name in found[0]):
                break
            cleanup = instructions[found[1]].handler  # three instructions, the last of which raises
            handler = cleanup and instructions[cleanup.target + 2].handler
        if handler is None:
            return None
        first, *second = self.code.instructions[handler.target : handler.target + 2]
        if first.name != "PUSH_EXC_INFO":
            return None
        return "with" if second[0].name == "WITH_EXCEPT_START" else "try"
