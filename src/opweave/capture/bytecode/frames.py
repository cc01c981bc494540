"""Decoded code, and a frame that is partway through it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, TracebackType
from typing import Any, NamedTuple

from opweave.capture.errors import Location

_OURS = frozenset({"opweave", "torch"})  # Under the alias, public names claim PyTorch's modules.
_LIBRARIES = sys.stdlib_module_names | _OURS | {"numpy"}
_LINE_WITHOUT_COLUMNS = b"\xe8\x00"  # an entry of `co_linetable`, for one instruction


def is_library(module: object) -> bool:
    """Whether a module's code is not the user's, so that its lines would tell them nothing."""
    return str(module).partition(".")[0] in _LIBRARIES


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
        # By handler, if it is that simple: the names that it catches.
        self.clauses: dict[int, list[str] | None] = clauses
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.slot_names = (*code.co_varnames, *cells, *code.co_freevars)


class Unread:
    """A local of a resumed frame. It is guarded only if the code loads it."""

    __slots__ = ("value", "source")

    def __init__(self, value: Any, source: Any) -> None:
        self.value, self.source = value, source


def _blank() -> Iterator[None]:
    yield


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
        return is_library(self.module)

    def add_to_traceback(self, error: BaseException) -> None:
        """Have an error show this frame's line, in place of the interpreter's own."""
        inner = error.__traceback__
        while inner and inner.tb_frame.f_globals.get("__package__") == __package__:
            inner = inner.tb_next
        filename, line, name = self.location
        code = _blank.__code__.replace(co_filename=filename, co_name=name, co_firstlineno=line)
        code = code.replace(co_linetable=_LINE_WITHOUT_COLUMNS * (len(code.co_code) // 2))
        # A generator that has not started has a frame, and no caller for it to keep alive.
        frame = FunctionType(code, self.globals)().gi_frame
        error.__traceback__ = TracebackType(inner, frame, 0, line)

    @property
    def is_protected(self) -> bool:
        """Whether the current instruction stands right inside a `try` or a `with`."""
        handler = self.current.handler
        return bool(handler and self.code.instructions[handler.target].name == "PUSH_EXC_INFO")

    def protection(self, ignored: frozenset[str] = frozenset()) -> str | None:
        """What would see an error of the current instruction: "except", only "finally", or nothing.

        A `with` may swallow the error, so it counts as an "except". opweave's own blocks don't,
        nor does a `try` that catches only the `ignored` built-in classes.
        """
        handler, instructions, found = self.current.handler, self.code.instructions, None
        while handler is not None:
            first, *later = instructions[handler.target :]
            if first.name != "PUSH_EXC_INFO":  # It only tidies the stack, and raises again.
                handler = next((x.handler for x in (first, *later) if x.name == "RERAISE"), None)
                continue
            if later[0].name == "WITH_EXCEPT_START":
                if not _is_ours(self.stack[handler.depth - 1]):
                    return "except"
            elif later[0].name == "POP_TOP" or any(
                each.name == "CHECK_EXC_MATCH" and each.handler == first.handler for each in later
            ):
                names = self.code.clauses[handler.target] or [""]
                if not (ignored.issuperset(names) and self.globals.keys().isdisjoint(names)):
                    return "except"
            else:
                found = "finally"
            handler = first.handler
        return found


def _is_ours(leave: Any) -> bool:
    """Whether an `__exit__` only switches modes back, as a failed graph does anyway."""
    leave = leave.value if type(leave) is Unread else leave
    owner = type(leave.__self__) if type(leave) is MethodType else object
    return owner.__module__.partition(".")[0] in _OURS
