"""What CPython 3.12 added or changed."""

from __future__ import annotations

import operator
from typing import Any

from opweave.capture.bytecode import instructions as common
from opweave.capture.bytecode.frames import NULL, RETURN, Frame
from opweave.capture.bytecode.instructions import Stack, Table, always, instruction, meaning

_INTRINSICS = {
    "INTRINSIC_UNARY_POSITIVE": operator.pos,
    "INTRINSIC_LIST_TO_TUPLE": tuple,
    # The generator that drives the frame turns a stray `StopIteration` into an error itself.
    "INTRINSIC_STOPITERATION_ERROR": lambda error: error,
}

TABLE: Table = common.COMMON | {
    "LOAD_ATTR": (common.load_attribute, lambda each: (each.argval, each.arg & 1)),
    "CALL_INTRINSIC_1": (common.unary, lambda each: _INTRINSICS[each.argrepr]),
    "CLEANUP_THROW": (common.reraise, common.number),
}
common.add_conditional_jumps(TABLE, "POP_JUMP")


@instruction(TABLE, "RETURN_CONST", meaning)
def return_const(machine: Any, frame: Frame, stack: Stack, value: Any) -> Any:
    stack.append(value)
    return RETURN


@instruction(TABLE, "LOAD_FAST_AND_CLEAR")
def load_and_clear(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    stack.append(frame.slots[index])
    frame.slots[index] = NULL


@instruction(TABLE, "LOAD_SUPER_ATTR", lambda each: (each.argval, each.arg & 1))
def load_super_attribute(machine: Any, frame: Frame, stack: Stack, argument: Any) -> None:
    stack.append(machine.do(*common.pop_many(stack, 3)))
    common.load_attribute(machine, frame, stack, argument)


@instruction(TABLE, "BINARY_SLICE")
def binary_slice(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    stack.append(slice(*common.pop_many(stack, 2)))
    common.binary(machine, frame, stack, operator.getitem)


@instruction(TABLE, "STORE_SLICE")
def store_slice(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    stack.append(slice(*common.pop_many(stack, 2)))
    common.store_item(machine, frame, stack, None)


@instruction(TABLE, "FOR_ITER", meaning)
def for_iter(machine: Any, frame: Frame, stack: Stack, target: int) -> None:
    if not common.advance(machine, frame, stack, target):
        stack.append(None)


@instruction(TABLE, "SEND", meaning)
def send(machine: Any, frame: Frame, stack: Stack, target: int) -> None:
    common.delegate(machine, frame, stack, target)


@instruction(TABLE, "END_FOR", always(slice(-2, None)))
@instruction(TABLE, "END_SEND", always(-2))
def drop(machine: Any, frame: Frame, stack: Stack, places: Any) -> None:
    del stack[places]
