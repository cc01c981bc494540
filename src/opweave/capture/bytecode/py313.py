"""What CPython 3.13 added or changed."""

from __future__ import annotations

import operator
from typing import Any

from opweave.capture.bytecode import instructions as common
from opweave.capture.bytecode import py312
from opweave.capture.bytecode.frames import Frame
from opweave.capture.bytecode.instructions import Run, Stack, Table, always, instruction


def _both(first: Run, second: Run) -> tuple[Run, Any]:
    """Two instructions in one, with four bits of the argument each."""

    def run(machine: Any, frame: Frame, stack: Stack, indices: int) -> None:
        first(machine, frame, stack, indices >> 4)
        second(machine, frame, stack, indices & 15)

    return run, common.number


TABLE: Table = py312.TABLE | {
    "END_FOR": (common.pop, common.number),
    "TO_BOOL": (common.unary, always(operator.truth)),
    "CONVERT_VALUE": (common.unary, lambda each: common.CONVERSIONS[each.arg]),
    "FORMAT_SIMPLE": (common.format_value, always(0)),
    "FORMAT_WITH_SPEC": (common.format_value, always(4)),
    "LOAD_FAST_LOAD_FAST": _both(common.load_fast, common.load_fast),
    "STORE_FAST_LOAD_FAST": _both(common.store_fast, common.load_fast),
    "STORE_FAST_STORE_FAST": _both(common.store_fast, common.store_fast),
}


@instruction(TABLE, "COMPARE_OP", lambda each: (common.COMPARISONS[each.argval], each.arg & 16))
def compare(machine: Any, frame: Frame, stack: Stack, argument: tuple[Any, int]) -> None:
    common.binary(machine, frame, stack, argument[0])
    if argument[1]:
        common.unary(machine, frame, stack, operator.truth)


@instruction(TABLE, "CALL_KW")
def call_with_keywords(machine: Any, frame: Frame, stack: Stack, count: int) -> Frame | None:
    return common.call_with(machine, frame, stack, count, stack.pop())


@instruction(TABLE, "SET_FUNCTION_ATTRIBUTE")
def set_function_attribute(machine: Any, frame: Frame, stack: Stack, flag: int) -> None:
    stack.append(common.with_attribute(machine, stack.pop(), flag, stack.pop()))
