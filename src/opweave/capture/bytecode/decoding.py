"""From a code object to instructions that are ready to run."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType
from typing import Any, NamedTuple

from opweave.capture.bytecode import py311, py312, py313
from opweave.capture.bytecode.frames import Code, Handler, Instruction
from opweave.capture.errors import Break

_TABLE = {11: py311, 12: py312, 13: py313}[sys.version_info.minor].TABLE
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
# These look at the frame of their caller, which an interpreted function does not have.
_INTROSPECTIVE = frozenset({"locals", "globals", "eval", "exec", "breakpoint"})
_FRAME_READERS = frozenset({"_getframe", "currentframe"})
_WITHOUT_ARGUMENTS = frozenset({"vars", "dir"})


class _Decoded(NamedTuple):
    """What a table's entry reads its argument from."""

    arg: int | None
    argval: Any
    argrepr: str


def decode(code: CodeType) -> Code:
    """The instructions of a function. One that can't be interpreted is refused as a whole."""
    if isinstance(found := _decode(code, code.co_filename), str):
        raise Break(f"{code.co_qualname} uses {found}")
    return found


def _reads_frame(each: dis.Instruction, following: list[dis.Instruction]) -> bool:
    if each.opname == "LOAD_GLOBAL" and each.argval in _WITHOUT_ARGUMENTS:
        return following[0].opname in ("PRECALL", "CALL") and following[0].arg == 0
    if each.opname == "LOAD_GLOBAL":
        return each.argval in _INTROSPECTIVE | _FRAME_READERS
    return each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _FRAME_READERS


# Code objects compare equal across files.
@functools.lru_cache(4096)
def _decode(code: CodeType, filename: str) -> Code | str:
    if code.co_flags & _ASYNCHRONOUS:
        return "async"
    bytecode: Any = dis.Bytecode(code)
    listed = list(bytecode)
    index_at = {each.offset: index for index, each in enumerate(listed)}
    handlers = {
        offset: Handler(index_at[entry.target], entry.depth, entry.lasti)
        for entry in bytecode.exception_entries
        for offset in range(entry.start, entry.end, 2)
    }
    instructions, line, keywords = [], code.co_firstlineno, ()
    for index, each in enumerate(listed):
        meaning = index_at[each.argval] if each.opcode in dis.hasjrel else each.argval
        if each.opname == "KW_NAMES":
            keywords = code.co_consts[each.arg]
        elif each.opname == "CALL":
            meaning, keywords = keywords, ()
        if _reads_frame(each, listed[index + 1 : index + 2]):
            return f"{each.argval}()"
        try:
            run, read = _TABLE[each.opname]
            argument = read(_Decoded(each.arg, meaning, each.argrepr))
        except KeyError:
            return f"the instruction {each.opname}"
        line = each.positions.lineno or line
        instructions.append(
            Instruction(run, argument, each.opname, line, handlers.get(each.offset))
        )
    clauses = {each.target: _clauses(listed, index_at, each.target) for each in handlers.values()}
    return Code(code, instructions, clauses)


def _clauses(listed: list[dis.Instruction], index_at: dict[int, int], start: int) -> Any:
    """The global names in a handler's `except` clauses, if that is all they are."""
    names, index = list[str](), start + 1
    while listed[start].opname == "PUSH_EXC_INFO":
        each = listed[index]
        if each.opname == "RERAISE":
            return names or None
        if each.opname == "LOAD_GLOBAL":
            names.append(each.argval)
        elif each.opname == "CHECK_EXC_MATCH" and listed[index + 1].opcode in dis.hasjrel:
            index = index_at[listed[index + 1].argval] - 1
        elif each.opname != "BUILD_TUPLE":
            break
        index += 1
    return None
