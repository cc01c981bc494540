"""Variables, branches, loops, checks and subroutines."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar, overload

from opweave.native.builder import Function, TraceError, current, error_record, tracing
from opweave.native.lanes import first_lanes
from opweave.native.pointers import Pointer, as_index
from opweave.native.types import Type, address, boolean
from opweave.native.values import Operand, Value, as_value, broadcast, cast, emit, extremum, unify

Held = TypeVar("Held", Value, Pointer)
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Var(Generic[Held]):
    """A mutable value or pointer: read and assign `.value`."""

    __slots__ = ("_type", "_dtype", "_slot", "_scope", "_bounds")

    @overload
    def __init__(self: Var[Pointer], initial: Pointer) -> None: ...
    @overload
    def __init__(self: Var[Value], initial: Operand, type: Type | None = None) -> None: ...
    def __init__(self, initial: Any, type: Type | None = None) -> None:
        function = current()
        self._dtype = initial.dtype if isinstance(initial, Pointer) else None
        if self._dtype is None:
            initial = as_value(initial) if type is None else cast(initial, type)
        self._type: Type = _register(initial).type
        self._slot, self._scope = function.allocate_as(self._type.llvm), function.scopes[-1]
        has_bounds = isinstance(initial, Pointer) and initial.bounds is not None
        self._bounds: Var[Value] | None = Var(initial.bounds) if has_bounds else None
        self.value = initial

    @property
    def value(self) -> Held:
        if not self._scope.is_open:
            raise TraceError("a Var was used after its block ended")
        # Inside a parallel loop this is loaded before the loop and captured.
        owner = self._scope.function
        name = owner.assign(f"load {self._type.llvm}, ptr {self._slot}")
        value = Value(self._type, name, owner.scopes[-1])
        bounds = None if self._bounds is None else self._bounds.value
        held: Any = value if self._dtype is None else Pointer(value, self._dtype, bounds)
        return held

    @value.setter
    def value(self, new: Held | bool | int | float) -> None:
        if self._scope.function is not current():
            raise TraceError("a parallel loop or subroutine cannot assign a Var from outside it")
        if isinstance(new, Pointer):
            value, matches = new.address, self._dtype is not None and new.dtype == self._dtype
        else:
            value = new if isinstance(new, Value) else unify(Value(self._type, "undef"), new)[1]
            value, matches = broadcast(value, self._type.lanes), True
        if not matches or value.type != self._type:
            raise TypeError(f"cannot assign {value.type} to a Var of {self._type}; use cast()")
        current().emit(f"store {value.typed}, ptr {self._slot}")
        if isinstance(new, Pointer) and self._bounds and new.bounds is not None:
            self._bounds.value = new.bounds


def _register(item: Value | Pointer) -> Value:
    return item.address if isinstance(item, Pointer) else item


def _condition(condition: Operand) -> str:
    value = cast(condition, boolean)
    if value.lanes != 1:
        raise TypeError(f"a condition must be a scalar, not {value.type}; reduce it or use select")
    return value.ref


@contextmanager
def when(condition: Operand) -> Iterator[None]:
    """Run the block if `condition` holds."""
    function = current()
    taken, otherwise, done = function.labels(3)
    function.branch(_condition(condition), taken, otherwise)
    scope = function.open_scope()
    yield
    function.close_scope(scope)
    function.jump(done, then_start=otherwise)
    function.jump(done, then_start=done)
    function.last_branch = (len(function.lines), done)


@contextmanager
def otherwise() -> Iterator[None]:
    """Run the block if the `when` block directly before it did not run."""
    function = current()
    position, done = function.last_branch
    if position != len(function.lines):
        raise TraceError("otherwise() must come directly after a when() block")
    del function.lines[-2:]  # reopen the empty alternative that when() left
    function.last_branch = (-1, "")
    scope = function.open_scope()
    yield
    function.close_scope(scope)
    function.jump(done, then_start=done)


@contextmanager
def loop_while(condition: Callable[[], Operand]) -> Iterator[None]:
    """Repeat the block while `condition()` holds."""
    function = current()
    head, body, done = function.labels(3)
    function.jump(head, then_start=head)
    function.branch(_condition(condition()), body, done)
    scope = function.open_scope()
    yield
    function.close_scope(scope)
    function.jump(head, then_start=done)


def loop(start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
    """Count like `range`, in i64. A step that is a Value must be positive."""
    if stop is None:
        start, stop = 0, start
    if isinstance(step, int) and step == 0:
        raise ValueError("the step of a loop must not be zero")
    descending = isinstance(step, int) and step < 0
    counter, limit = Var(as_index(start)), as_index(stop)
    with loop_while(lambda: counter.value > limit if descending else counter.value < limit):
        index = counter.value
        yield index
        counter.value = emit(index.type, f"add nsw {index.typed}, {as_index(step).ref}")


def vectors(count: Operand, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Cover `range(count)` in steps of `lanes`, giving each start and its mask.

    The body is traced twice: for whole vectors with the mask None, then for the masked tail.
    """
    total = extremum(as_index(count), 0, largest=True)
    whole = total - total % lanes
    for index in loop(0, whole, lanes):
        yield index, None
    if lanes > 1:
        with when(whole < total):
            yield whole, first_lanes(total - whole, lanes)


def require(condition: Operand, message: str, error: type[Exception] = ValueError) -> None:
    """Stop the kernel and raise the built-in exception `error` unless `condition` holds."""
    failed = current().assign(f"xor i1 {_condition(condition)}, true")
    current().fail_if(failed, error_record(message, error))


def _map_registers(tree: Any, replace: Callable[[Value], Any]) -> Any:
    """Rebuild nested tuples, lists and dicts with each value and address replaced."""
    if isinstance(tree, Value):
        return replace(tree)
    if isinstance(tree, Pointer):
        return Pointer(replace(tree.address), tree.dtype, _map_registers(tree.bounds, replace))
    if isinstance(tree, dict):
        return {key: _map_registers(item, replace) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map_registers(item, replace) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def _signature(tree: Any) -> Any:
    if isinstance(tree, Value):
        return Value, tree.type
    if isinstance(tree, Pointer):
        return Pointer, tree.dtype, tree.address.type
    if isinstance(tree, tuple | list | dict):
        return type(tree), *map(_signature, tree.items() if isinstance(tree, dict) else tree)
    return type(tree), tree


def _define(body: Callable[..., Any], args: Any, kwargs: Any) -> tuple[str, Any]:
    module = current().module
    with tracing(Function(module, module.fresh("@subroutine"))) as function:
        parameters: list[str] = []

        def receive(value: Value) -> Value:
            parameter = Value(value.type, module.fresh("%v"), function.scopes[0])
            parameters.append(parameter.typed)
            return parameter

        def send(value: Value) -> None:
            function.emit(f"store {value.typed}, {receive(Value(address, '')).typed}")

        args, kwargs = _map_registers((args, kwargs), receive)
        result = body(*args, **kwargs)
        _map_registers(result, send)
        function.finish(", ".join(parameters))
    return function.name, result


def subroutine(body: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile `body` once per kernel and call it, instead of inlining it at each use.

    Values and pointers among the arguments are passed at run time. Anything else must be
    hashable, and each distinct combination gets its own copy.
    """

    @functools.wraps(body)
    def invoke(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        caller, key = current(), (body, _signature((args, kwargs)))
        if key not in caller.module.subroutines:
            caller.module.subroutines[key] = _define(body, args, kwargs)
        name, result = caller.module.subroutines[key]
        passed: list[str] = []
        _map_registers((args, kwargs), lambda value: passed.append(value.typed))
        slots: list[str] = []
        _map_registers(result, lambda value: slots.append(caller.allocate_as(value.type.llvm)))
        passed += [f"ptr {slot}" for slot in slots]
        caller.propagate(caller.assign(f"call ptr {name}({', '.join(passed)})"))
        return _map_registers(
            result, lambda value: emit(value.type, f"load {value.type.llvm}, ptr {slots.pop(0)}")
        )

    return invoke
