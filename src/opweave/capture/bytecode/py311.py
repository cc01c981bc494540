"""What is particular to CPython 3.11."""

from __future__ import annotations

import operator
from typing import Any

from opweave.capture.bytecode import instructions as common
from opweave.capture.bytecode.frames import Frame
from opweave.capture.bytecode.instructions import Stack, Table, always, instruction, meaning

TABLE: Table = common.COMMON | {
    "PRECALL": (common.nothing, common.number),
    "LOAD_ATTR": (common.load_attribute, lambda each: (each.argval, 0)),
    "LOAD_METHOD": (common.load_attribute, lambda each: (each.argval, 1)),
    "UNARY_POSITIVE": (common.unary, always(operator.pos)),
    "LIST_TO_TUPLE": (common.unary, always(tuple)),
}
common.add_conditional_jumps(TABLE, "POP_JUMP_FORWARD")
common.add_conditional_jumps(TABLE, "POP_JUMP_BACKWARD")


@instruction(TABLE, "JUMP_IF_TRUE_OR_POP", lambda each: (each.argval, True))
@instruction(TABLE, "JUMP_IF_FALSE_OR_POP", lambda each: (each.argval, False))
def jump_or_pop(machine: Any, frame: Frame, stack: Stack, argument: tuple[int, bool]) -> None:
    if machine.do(operator.truth, stack[-1]) is argument[1]:
        frame.next = argument[0]
    else:
        stack.pop()


@instruction(TABLE, "FOR_ITER", meaning)
def for_iter(machine: Any, frame: Frame, stack: Stack, target: int) -> None:
    if not common.advance(machine, frame, stack, target):
        stack.pop()


@instruction(TABLE, "SEND", meaning)
def send(machine: Any, frame: Frame, stack: Stack, target: int) -> None:
    if not common.delegate(machine, frame, stack, target):
        del stack[-2]
