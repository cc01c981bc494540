"""The instructions that every supported version of CPython has.

Each takes the machine, the frame, its stack and the decoded argument. It answers with nothing, a
frame to enter, `RETURN` or `YIELD`. Whatever may run a user's code goes through `machine.do`.
"""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from opweave.capture.bytecode import primitives
from opweave.capture.bytecode.frames import NULL, RETURN, YIELD, Frame, Unread

Stack = list[Any]
Run = Callable[[Any, Frame, Stack, Any], Any]
# By name: what runs an instruction, and how its argument is read from `dis`.
Table = dict[str, tuple[Run, Callable[[Any], Any]]]
COMMON: Table = {}

_ARITHMETIC = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "@": "matmul", "<<": "lshift", ">>": "rshift"},
    **{"&": "and", "|": "or", "^": "xor"},
}
ARITHMETIC = {sign: getattr(operator, f"__{name}__") for sign, name in _ARITHMETIC.items()}
IN_PLACE = {f"{sign}=": getattr(operator, f"i{name}") for sign, name in _ARITHMETIC.items()}
COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq},
    **{"!=": operator.ne, ">": operator.gt, ">=": operator.ge},
}
CONVERSIONS = (None, str, repr, ascii)
number, meaning = operator.attrgetter("arg"), operator.attrgetter("argval")


def instruction(table: Table, names: str, read: Any = number) -> Callable[[Run], Run]:
    def add(run: Run) -> Run:
        table.update(dict.fromkeys(names.split(), (run, read)))
        return run

    return add


def always(value: Any) -> Callable[[Any], Any]:
    return lambda _: value


def pop_many(stack: Stack, count: int) -> list[Any]:
    items = stack[len(stack) - count :]
    del stack[len(stack) - count :]
    return items


# A frame's free variables are in place before it starts, and so is a generator.
@instruction(COMMON, "NOP RESUME EXTENDED_ARG COPY_FREE_VARS RETURN_GENERATOR KW_NAMES")
def nothing(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    return None


@instruction(COMMON, "POP_TOP")
def pop(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    stack.pop()


@instruction(COMMON, "LOAD_CONST", meaning)
@instruction(COMMON, "PUSH_NULL", always(NULL))
@instruction(COMMON, "LOAD_ASSERTION_ERROR", always(AssertionError))
@instruction(COMMON, "LOAD_BUILD_CLASS", always(builtins.__build_class__))
def push(machine: Any, frame: Frame, stack: Stack, value: Any) -> None:
    stack.append(value)


@instruction(COMMON, "COPY")
def copy(machine: Any, frame: Frame, stack: Stack, depth: int) -> None:
    stack.append(stack[-depth])


@instruction(COMMON, "SWAP")
def swap(machine: Any, frame: Frame, stack: Stack, depth: int) -> None:
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


def slot(machine: Any, frame: Frame, index: int) -> Any:
    if type(value := frame.slots[index]) is Unread:
        value = frame.slots[index] = machine.admit(value.value, value.source)
    return value


def _unbound(frame: Frame, index: int) -> NameError:
    name = frame.code.slot_names[index]
    kind = NameError if name in frame.code.code.co_freevars else UnboundLocalError
    return kind(f"cannot access variable {name!r} where it is not associated with a value")


@instruction(COMMON, "LOAD_FAST LOAD_FAST_CHECK LOAD_CLOSURE")
def load_fast(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    if (value := slot(machine, frame, index)) is NULL:
        raise _unbound(frame, index)
    stack.append(value)


@instruction(COMMON, "STORE_FAST")
def store_fast(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    frame.slots[index] = stack.pop()


@instruction(COMMON, "DELETE_FAST")
def delete_fast(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    load_fast(machine, frame, [], index)
    frame.slots[index] = NULL


@instruction(COMMON, "MAKE_CELL")
def make_cell(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    value = slot(machine, frame, index)
    frame.slots[index] = CellType() if value is NULL else CellType(value)


def _contents(machine: Any, frame: Frame, index: int) -> Any:
    try:
        return machine.do(getattr, slot(machine, frame, index), "cell_contents")
    except ValueError:
        raise _unbound(frame, index) from None


@instruction(COMMON, "LOAD_DEREF")
def load_deref(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    stack.append(_contents(machine, frame, index))


@instruction(COMMON, "STORE_DEREF")
def store_deref(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    machine.do(setattr, slot(machine, frame, index), "cell_contents", stack.pop())


@instruction(COMMON, "DELETE_DEREF")
def delete_deref(machine: Any, frame: Frame, stack: Stack, index: int) -> None:
    _contents(machine, frame, index)
    machine.do(delattr, slot(machine, frame, index), "cell_contents")


@instruction(COMMON, "LOAD_GLOBAL", lambda each: (each.argval, each.arg & 1))
def load_global(machine: Any, frame: Frame, stack: Stack, argument: tuple[str, int]) -> None:
    name, fillers = argument
    stack += [*[NULL] * fillers, machine.do(primitives.load_global, frame.globals, name)]


@instruction(COMMON, "STORE_GLOBAL", meaning)
def store_global(machine: Any, frame: Frame, stack: Stack, name: str) -> None:
    machine.do(operator.setitem, machine.scope(frame.globals), name, stack.pop())


def load_attribute(machine: Any, frame: Frame, stack: Stack, argument: tuple[str, int]) -> None:
    stack[-1] = machine.do(getattr, stack[-1], argument[0])
    if argument[1]:
        stack.append(NULL)


@instruction(COMMON, "STORE_ATTR", meaning)
def store_attribute(machine: Any, frame: Frame, stack: Stack, name: str) -> None:
    machine.do(setattr, stack.pop(), name, stack.pop())


@instruction(COMMON, "DELETE_ATTR", meaning)
def delete_attribute(machine: Any, frame: Frame, stack: Stack, name: str) -> None:
    machine.do(delattr, stack.pop(), name)


@instruction(COMMON, "UNARY_NEGATIVE", always(operator.neg))
@instruction(COMMON, "UNARY_INVERT", always(operator.invert))
@instruction(COMMON, "UNARY_NOT", always(operator.not_))
@instruction(COMMON, "GET_ITER GET_YIELD_FROM_ITER", always(iter))
def unary(machine: Any, frame: Frame, stack: Stack, function: Any) -> None:
    stack[-1] = machine.do(function, stack[-1])


@instruction(COMMON, "BINARY_OP", lambda each: (ARITHMETIC | IN_PLACE)[each.argrepr])
@instruction(COMMON, "COMPARE_OP", lambda each: COMPARISONS[each.argval])
@instruction(COMMON, "IS_OP", lambda each: operator.is_not if each.arg else operator.is_)
@instruction(COMMON, "BINARY_SUBSCR", always(operator.getitem))
def binary(machine: Any, frame: Frame, stack: Stack, function: Any) -> None:
    right = stack.pop()
    stack[-1] = machine.do(function, stack[-1], right)


@instruction(COMMON, "CONTAINS_OP")
def contains(machine: Any, frame: Frame, stack: Stack, negates: int) -> None:
    stack.append(machine.do(operator.contains, stack.pop(), stack.pop()) != bool(negates))


@instruction(COMMON, "STORE_SUBSCR")
def store_item(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    value, container, key = pop_many(stack, 3)
    machine.do(operator.setitem, container, key, value)


@instruction(COMMON, "DELETE_SUBSCR")
def delete_item(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    machine.do(operator.delitem, *pop_many(stack, 2))


@instruction(COMMON, "BUILD_TUPLE", lambda each: (tuple, each.arg))
@instruction(COMMON, "BUILD_LIST", lambda each: (list, each.arg))
@instruction(COMMON, "BUILD_STRING", lambda each: ("".join, each.arg))
@instruction(COMMON, "BUILD_SLICE", lambda each: (lambda parts: slice(*parts), each.arg))
def build(machine: Any, frame: Frame, stack: Stack, argument: tuple[Any, int]) -> None:
    stack.append(argument[0](pop_many(stack, argument[1])))


@instruction(COMMON, "BUILD_SET")
def build_set(machine: Any, frame: Frame, stack: Stack, count: int) -> None:
    stack.append(machine.do(set, pop_many(stack, count)))


def _mapping(machine: Any, keys: Any, values: Any) -> dict[Any, Any]:
    made: dict[Any, Any] = {}
    for key, value in zip(keys, values, strict=True):
        machine.do(operator.setitem, made, key, value)
    return made


@instruction(COMMON, "BUILD_MAP")
def build_map(machine: Any, frame: Frame, stack: Stack, count: int) -> None:
    items = pop_many(stack, 2 * count)
    stack.append(_mapping(machine, items[::2], items[1::2]))


@instruction(COMMON, "BUILD_CONST_KEY_MAP")
def build_const_key_map(machine: Any, frame: Frame, stack: Stack, count: int) -> None:
    stack.append(_mapping(machine, stack.pop(), pop_many(stack, count)))


def _update_from_mapping(mapping: dict[Any, Any], more: Any) -> None:
    if not hasattr(more, "keys"):
        raise TypeError(f"{type(more).__name__!r} object is not a mapping")
    mapping.update(more)


@instruction(COMMON, "LIST_APPEND", lambda each: (list.append, each.arg))
@instruction(COMMON, "LIST_EXTEND", lambda each: (list.extend, each.arg))
@instruction(COMMON, "SET_ADD", lambda each: (set.add, each.arg))
@instruction(COMMON, "SET_UPDATE", lambda each: (set.update, each.arg))
@instruction(COMMON, "DICT_UPDATE", lambda each: (_update_from_mapping, each.arg))
@instruction(COMMON, "DICT_MERGE", lambda each: (primitives.merge_keywords, each.arg))
def grow(machine: Any, frame: Frame, stack: Stack, argument: tuple[Any, int]) -> None:
    value = stack.pop()
    machine.do(argument[0], stack[-argument[1]], value)


@instruction(COMMON, "MAP_ADD")
def map_add(machine: Any, frame: Frame, stack: Stack, depth: int) -> None:
    key, value = pop_many(stack, 2)
    machine.do(operator.setitem, stack[-depth], key, value)


@instruction(COMMON, "UNPACK_SEQUENCE")
def unpack(machine: Any, frame: Frame, stack: Stack, count: int) -> None:
    items = machine.do(primitives.take, machine.do(iter, stack.pop()), count + 1)
    if len(items) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    stack += reversed(items)


@instruction(COMMON, "UNPACK_EX")
def unpack_starred(machine: Any, frame: Frame, stack: Stack, counts: int) -> None:
    after, before = divmod(counts, 256)
    items = machine.do(list, stack.pop())
    if (end := len(items) - after) < before:
        raise ValueError(
            f"not enough values to unpack (expected at least {before + after}, got {len(items)})"
        )
    stack += reversed([*items[:before], items[before:end], *items[end:]])


@instruction(COMMON, "JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT", meaning)
def jump(machine: Any, frame: Frame, stack: Stack, target: int) -> None:
    frame.next = target


def add_conditional_jumps(table: Table, prefix: str) -> None:
    def on_truth(wanted: bool) -> Run:
        def run(machine: Any, frame: Frame, stack: Stack, target: int) -> None:
            if machine.do(operator.truth, stack.pop()) is wanted:
                frame.next = target

        return run

    def on_none(wanted: bool) -> Run:
        def run(machine: Any, frame: Frame, stack: Stack, target: int) -> None:
            if (stack.pop() is None) is wanted:
                frame.next = target

        return run

    runs = {"TRUE": on_truth(True), "FALSE": on_truth(False)}
    runs |= {"NONE": on_none(True), "NOT_NONE": on_none(False)}
    table.update({f"{prefix}_IF_{name}": (run, meaning) for name, run in runs.items()})


def advance(machine: Any, frame: Frame, stack: Stack, target: int) -> bool:
    """Push the next item of a loop, or else jump out of it."""
    if (item := machine.do(next, stack[-1], NULL)) is NULL:
        frame.next = target
        return False
    stack.append(item)
    return True


def delegate(machine: Any, frame: Frame, stack: Stack, target: int) -> bool:
    """One round of `yield from`. False once the result is on the stack."""
    try:
        stack[-1] = machine.do(primitives.send, stack[-2], stack[-1])
    except StopIteration as stop:
        stack[-1], frame.next = stop.value, target
        return False
    return True


def call_with(machine: Any, frame: Frame, stack: Stack, count: int, names: Any) -> Frame | None:
    # Versions differ in where the filler stands beside the callable, and here it is just dropped.
    function, *args = [each for each in pop_many(stack, count + 2) if each is not NULL]
    keywords = dict(zip(names, pop_many(args, len(names)), strict=True))
    if function is super and not args and "__class__" in frame.code.code.co_freevars:
        is_cell = frame.code.slot_names[0] in frame.code.code.co_cellvars
        owner = _contents(machine, frame, frame.code.slot_names.index("__class__"))
        args = [owner, _contents(machine, frame, 0) if is_cell else slot(machine, frame, 0)]
    return _entered(stack, machine.enter(function, args, keywords))


def _entered(stack: Stack, outcome: Any) -> Frame | None:
    if type(outcome) is Frame:
        return outcome
    stack.append(outcome)
    return None


@instruction(COMMON, "CALL", lambda each: (each.arg, each.argval))
def call(machine: Any, frame: Frame, stack: Stack, argument: tuple[int, Any]) -> Frame | None:
    return call_with(machine, frame, stack, *argument)


@instruction(COMMON, "CALL_FUNCTION_EX")
def call_unpacked(machine: Any, frame: Frame, stack: Stack, flags: int) -> Frame | None:
    keywords: dict[str, Any] = {}
    if flags & 1:
        machine.do(primitives.merge_keywords, keywords, stack.pop())
    args = machine.do(tuple, stack.pop())
    (function,) = [each for each in pop_many(stack, 2) if each is not NULL]
    return _entered(stack, machine.enter(function, args, keywords))


def with_attribute(machine: Any, function: Any, flag: int, value: Any) -> Any:
    """A function that is being defined, with the attribute that a flag stands for."""
    if flag == 8:
        made = FunctionType(function.__code__, function.__globals__, None, None, value)
        made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return made
    if flag == 4:
        value = dict(zip(value[::2], value[1::2], strict=True))
    name = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__"}[flag]
    machine.do(setattr, function, name, value)
    return function


@instruction(COMMON, "MAKE_FUNCTION")
def make_function(machine: Any, frame: Frame, stack: Stack, flags: int | None) -> None:
    code = stack.pop()
    empty = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(code, frame.globals, None, None, empty)
    for flag in (8, 4, 2, 1):
        if (flags or 0) & flag:
            function = with_attribute(machine, function, flag, stack.pop())
    stack.append(function)


@instruction(COMMON, "RETURN_VALUE", always(RETURN))
@instruction(COMMON, "YIELD_VALUE", always(YIELD))
def leave(machine: Any, frame: Frame, stack: Stack, how: Any) -> Any:
    return how


@instruction(COMMON, "FORMAT_VALUE")
def format_value(machine: Any, frame: Frame, stack: Stack, flags: int) -> None:
    spec = stack.pop() if flags & 4 else ""
    if convert := CONVERSIONS[flags & 3]:
        stack[-1] = machine.do(convert, stack[-1])
    stack[-1] = machine.do(format, stack[-1], spec)


@instruction(COMMON, "IMPORT_NAME", meaning)
def import_name(machine: Any, frame: Frame, stack: Stack, name: str) -> None:
    level, members = pop_many(stack, 2)
    stack.append(machine.do(primitives.import_name, name, frame.globals, members, level))


@instruction(COMMON, "IMPORT_FROM", meaning)
def import_from(machine: Any, frame: Frame, stack: Stack, name: str) -> None:
    stack.append(machine.do(primitives.import_from, stack[-1], name))


@instruction(COMMON, "RAISE_VARARGS")
def raise_error(machine: Any, frame: Frame, stack: Stack, count: int) -> None:
    if not count:
        # With no handler of its own, a frame raises what its caller is handling.
        machine.do(primitives.throw, machine.handled or machine.do(_being_handled), NULL)
    error, cause = [*pop_many(stack, count), NULL][:2]
    machine.do(primitives.throw, error, cause)


def _being_handled() -> BaseException:
    return sys.exception() or RuntimeError("No active exception to reraise")


@instruction(COMMON, "RERAISE")
def reraise(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    raise stack.pop()


@instruction(COMMON, "PUSH_EXC_INFO")
def push_exc_info(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    stack.insert(-1, machine.handled)
    machine.handled = stack[-1]


@instruction(COMMON, "POP_EXCEPT")
def pop_except(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    machine.handled = stack.pop()


@instruction(COMMON, "CHECK_EXC_MATCH")
def check_exc_match(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    stack[-1] = isinstance(stack[-2], stack[-1])


@instruction(COMMON, "BEFORE_WITH")
def before_with(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    enter, leave = (machine.do(primitives.special, stack[-1], n) for n in ("__enter__", "__exit__"))
    if enter is NULL or leave is NULL:
        kind = machine.do(type, stack[-1]).__name__
        raise TypeError(f"{kind!r} object does not support the context manager protocol")
    stack[-1:] = leave, machine.do(enter)


@instruction(COMMON, "WITH_EXCEPT_START")
def with_except_start(machine: Any, frame: Frame, stack: Stack, _: Any) -> None:
    error = stack[-1]
    stack.append(machine.do(stack[-4], type(error), error, error.__traceback__))
