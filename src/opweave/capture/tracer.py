"""`Tracer`: the machine that calls functions in thought."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from types import ClassMethodDescriptorType, CodeType, FunctionType, MethodType
from typing import Any

from opweave.capture import marks, modes, tensors, values
from opweave.capture.bytecode.decoding import decode
from opweave.capture.bytecode.frames import NULL, Frame, Unread
from opweave.capture.errors import Break, Location, is_interrupt
from opweave.capture.foreign import ForeignCalls
from opweave.capture.hazards import Hazard
from opweave.capture.marks import Treatment
from opweave.capture.reach import overloads
from opweave.capture.values import ATOMS, NATIVE_METHODS, SYMBOLIC, is_a, name_of
from opweave.core.generator import Generator as RandomGenerator
from opweave.core.keys import Key
from opweave.core.state import state
from opweave.core.symbolic import GuardOnDataDependentSymNode
from opweave.fake import FakeTensor

Rule = Callable[..., Any]
# How to trace the calls of a function or class, by its id. A rule gets the tracer first.
RULES: dict[int, tuple[Any, Rule]] = {}
# The same for all built-in methods of a class. A rule gets the method after the tracer.
METHOD_RULES: dict[type, Rule] = {}
MOST_OPERATIONS, DEEPEST_STACK = 2_000_000, 200
# A built-in operator that accepts fakes raises none of these for real tensors like them.
_NEVER_FROM_DATA = frozenset({"NotImplementedError", "TypeError", "AttributeError", "ImportError"})
_UNREMARKABLE = ATOMS | {FakeTensor, tuple, list, dict, MethodType}


class TooLong(Break):
    """Tracing would take too long, so Python runs all that is left."""


def rule(*functions: Any) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update({id(each): (each, function) for each in functions})
        return function

    return add


def method_rule(*kinds: type) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        METHOD_RULES.update(dict.fromkeys(kinds, function))
        return function

    return add


class Tracer(ForeignCalls):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The step that made an object. If it can't outlive the trace, Python must run that step.
        self.births: dict[int, tuple[Any, int]] = {}
        self.failures: dict[int, Location] = {}
        self.generators: list[tuple[Any, Frame]] = []
        # If a graph fails and can't start over, the handlers at its start get the error.
        self.resumed_in: list[tuple[Frame, Any]] = []
        self.hazards: list[Hazard] = []
        # Whether `allow_in_graph` functions that share state may be interpreted, and one was.
        self.may_inline, self.has_inlined = True, False
        # Copies that operators gave in place of live views, with their steps.
        self.copies: list[tuple[Any, int]] = []
        self.is_finished = False
        self._operations = 0
        self._last_location = Location("<unknown>", 0, "")

    def location(self) -> Location:
        """The line of the user's code that is running."""
        frames = self.frames[::-1]
        theirs = (each for each in frames if not each.is_library)
        if frames:
            self._last_location = next(theirs, frames[0]).location
        return self._last_location

    def push(self, frame: Frame) -> None:
        if len(self.frames) > DEEPEST_STACK:
            raise TooLong(f"calls are nested more than {DEEPEST_STACK} deep")
        frame.born = self.steps
        self.frames.append(frame)

    def unwind(self, error: BaseException, floor: int = 0) -> None:
        if is_interrupt(error):
            raise error
        if isinstance(error, GuardOnDataDependentSymNode):
            raise Break("Python needs a value that depends on a tensor's data")
        if isinstance(error, RecursionError):
            raise TooLong("calls are nested too deeply")
        if id(error) not in self.failures:
            self.failures[id(error)] = self.location()
            self.births.setdefault(id(error), (error, self.steps))
            if error.__context__ is None and error is not self.handled:
                error.__context__ = self.handled
        super().unwind(error, floor)

    def pass_through(self, frame: Frame, error: BaseException) -> None:
        """An error that matters is raised again by Python, which gives it a traceback."""

    def do(self, function: Any, /, *args: Any) -> Any:
        return self.call(function, args, {})

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call. A break inside it is one at the instruction that led here."""
        if type(result := self.enter(function, args, kwargs)) is not Frame:
            return result
        floor = len(self.frames)
        self.push(result)
        return self.finish(floor)

    def enter(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise TooLong(f"the function takes more than {MOST_OPERATIONS} steps")
        if (found := RULES.get(id(function))) is not None:
            self.pin(function)
            return self._apply(found[1], function, args, kwargs)
        kind = type(function)
        if kind is MethodType:
            return self.enter(function.__func__, (function.__self__, *args), kwargs)
        if kind in NATIVE_METHODS or kind is ClassMethodDescriptorType:
            return self._call_native_method(function, args, kwargs)
        if (treatment := marks.treatments.get(function)) is not None:
            return self._call_marked(treatment, function, args, kwargs)
        if tensors.is_operator(function):
            self.pin(function)
            return self._call_operator(function, args, kwargs)
        if kind is FunctionType:
            return self.interpret(function, args, kwargs)
        if (method := self.special(function, "__call__")) is NULL:
            raise TypeError(f"{self.type_of(function).__name__!r} object is not callable")
        return self.enter(method, args, kwargs)

    def constant(self, value: Any, path: str) -> Any:
        """Admit an object that every call finds in the same place."""
        return self.admit(value, self.guards.fixed(value, path))

    def _apply(self, handler: Rule, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            result = handler(self, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            raise Break(f"{name_of(function)} is called with unusual arguments") from None
        if type(result) not in _UNREMARKABLE:
            self.births.setdefault(id(result), (result, self.steps))
        return result

    def _call_native_method(self, method: Any, args: Sequence[Any], kwargs: Any) -> Any:
        base = method.__objclass__
        handler = METHOD_RULES.get(BaseException if issubclass(base, BaseException) else base)
        is_class_method = type(method) is ClassMethodDescriptorType
        if handler is None or not (args and (is_class_method or is_a(args[0], base))):
            if method.__name__ == "__getattribute__" and len(args) == 2:
                return self.built_in_attribute(method, *args)
            if args and type(args[0]) in SYMBOLIC:
                return self.enter(method, (self.fixed(args[0]), *args[1:]), kwargs)
            called = args[0] if args and method.__name__ == "__call__" else method
            raise Break(f"{name_of(called)} is not written in Python")
        if method.__name__ == "__getattribute__":
            return self.built_in_attribute(method, *args)
        return self._apply(handler, method, (method, *args), kwargs)

    def _call_marked(self, how: Treatment, function: Any, args: Any, kwargs: Any) -> Any:
        self.pin(function)
        if how in (Treatment.SKIP, Treatment.SKIP_FRAME):
            why = f": {reason}" if (reason := marks.reasons.get(function)) else ""
            found = Break(f"compilation is disabled for {name_of(function)}{why}")
            found.skips_frame = how is Treatment.SKIP_FRAME
            raise found
        if how is Treatment.CONSTANT:
            given = [each if id(each) in self.handles else self.plain(each) for each in args]
            return self.constant(function(*given, **self.plain(kwargs)), name_of(function))
        if how is Treatment.UNWRAP:
            return self.enter(self.attribute(function, "__wrapped__"), args, kwargs)
        if self.may_inline and type(function) is FunctionType and self.is_entangled(function):
            self.has_inlined = True
            return self.interpret(function, args, kwargs)
        return self.call_foreign(function, args, kwargs, is_traced_through=True)

    def _call_operator(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if type(function) is not FunctionType and (custom := overloads(function)):
            is_composite = any(Key.CompositeImplicitAutograd in each.kernels for each in custom)
            return self.call_foreign(function, args, kwargs, is_composite)
        name = tensors.method_name(function)
        if type(function) is FunctionType and function.__name__ in tensors.UNTRACEABLE:
            raise Break(f"{name_of(function)} is called")
        if not (args and type(args[0]) is FakeTensor):
            name = None
        if name is not None and self.member(self.type_of(args[0]), name) is not function:
            name = None  # The node must not look the method up.
        if name in tensors.DESCRIPTIVE:
            return self.recorder.run(function, self.operand(args), self.operand(kwargs))
        return self.record(function, args, kwargs, name)

    def operand(self, value: Any) -> Any:
        """A value as an operator's argument: tensors, numbers and constants, in containers."""
        kind = type(value)
        if kind is FakeTensor or kind in ATOMS or kind in SYMBOLIC:
            return value
        if is_a(value, tuple) or kind is list:
            items = [self.operand(each) for each in self.contents(value)]
            return items if kind is list else tuple(items)
        if kind is slice:
            return slice(*map(self.operand, (value.start, value.stop, value.step)))
        if kind is dict:
            return {self.plain(k): self.operand(v) for k, v in self.contents(value).items()}
        if kind is RandomGenerator and id(value) in self.handles:
            self.pin(value)
        elif not values.is_constant(value):
            raise Break(f"an operator is given a {kind.__name__}")
        return value

    def record(self, function: Any, args: Any, kwargs: Any, method: str | None = None) -> Any:
        """Call an operator, and add it to the graph."""
        where = self.location()
        self.env.location = where.filename, where.line
        is_built_in = method is not None or tensors.is_built_in(function)
        args, kwargs = [*map(self.operand, args)], kwargs and self.operand(kwargs)
        hazards = self.recorder.watcher.hazards
        try:
            result = self.recorder.call(function, args, kwargs, where, method)
        except Break as found:
            # Operators refuse fakes with a `RuntimeError`, and an `IndexError` may end a loop.
            is_odd = is_built_in and not isinstance(found.__cause__, RuntimeError | IndexError)
            is_handled = any(frame.protection() == "except" for frame in self.frames)
            if is_odd and isinstance(found.__cause__, Exception) and not is_handled:
                found.suspect = found.__cause__
            raise
        if self.recorder.watcher.hazards > hazards:
            self.note_hazard(where, _NEVER_FROM_DATA if is_built_in else frozenset())
        while state.stand_ins:
            self.copies.append((state.stand_ins.pop(), self.steps))
        if type(result) is not FakeTensor and not tensors.is_result(result):
            raise Break(f"{name_of(function)} gives a {type(result).__name__}")
        return result

    def note_hazard(self, where: Location, never: frozenset[str] = frozenset()) -> None:
        """What was just recorded can fail on its data, though not with the errors in `never`."""
        has_moved = any(not x.slots or x.current.handler != at for x, at in self.resumed_in)
        handlers, missed = set(), {"except"} if has_moved else set()
        for frame in self.frames:
            if kind := frame.protection(never):
                handlers.add(kind)
                # A handler at the graph's start gets the error with the locals of that moment.
                if (
                    frame is self.frames[-1]
                    or (frame, frame.current.handler) not in self.resumed_in
                ):
                    missed.add(kind)
        self.hazards.append(Hazard(self.steps, where, len(self.effects), handlers, missed))

    def interpret(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """The frame for a call of a Python function, or its generator."""
        code, closure = function.__code__, function.__closure__ or ()
        decoded = decode(code)
        slots = self._bind(function, code, args, kwargs)
        slots += [NULL] * (len(decoded.slot_names) - len(slots) - len(closure))
        if (handle := self.handles.get(id(function))) is None:
            slots += closure
        else:
            name, path, is_state = handle.source
            guards, is_fixed = self.guards, self.guards.is_constant(name, function)
            test = f"{name}.__code__ is {guards.constant(code)}"
            if not is_fixed:
                test += f" and {name}.__globals__ is {guards.constant(function.__globals__)}"
            guards.require(test, f"{path} has the code of {code.co_qualname}")
            for index, (cell, variable) in enumerate(zip(closure, code.co_freevars, strict=True)):
                if is_fixed:
                    slots.append(self.fix(cell, variable))
                else:
                    source = guards.read(f"{name}.__closure__[{index}]", variable, is_state)
                    slots.append(Unread(cell, source))
        frame = Frame(decoded, function.__globals__, slots, [], 0)
        if not code.co_flags & inspect.CO_GENERATOR:
            return frame
        generator = self._drive(frame)
        self.generators.append((generator, frame))
        self.births[id(generator)] = generator, self.steps
        return generator

    def _defaults(self, function: FunctionType, name: str) -> Any:
        found, handle = getattr(function, name), self.handles.get(id(function))
        if handle is None:
            return found
        if type(found) is tuple and values.is_constant(found):
            variable, path, _ = handle.source
            test = f"{variable}.{name} is {self.guards.constant(found)}"
            if self.guards.is_constant(variable, function):
                self.guards.require(test, f"{path} has the same defaults")
                return found
        return self.part(handle.source, f".{name}", found)

    def _bind(self, function: Any, code: CodeType, args: Sequence[Any], kwargs: Any) -> list[Any]:
        """The values of a function's parameters. Python itself reports a call that is wrong."""
        count, total = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        slots = [*args[:count], *[NULL] * (total - min(len(args), count))]
        names, extra = code.co_varnames[:total], {}
        fits = len(args) <= count or bool(code.co_flags & inspect.CO_VARARGS)
        for name, value in kwargs.items():
            if name in names[code.co_posonlyargcount :]:
                fits &= slots[index := names.index(name)] is NULL
                slots[index] = value
            else:
                fits &= type(name) is str and bool(code.co_flags & inspect.CO_VARKEYWORDS)
                extra[name] = value
        for index in range(min(len(args), count), total):
            if slots[index] is NULL and index < count:
                defaults = self._defaults(function, "__defaults__") or ()
                slots[index] = defaults[index - count] if count - index <= len(defaults) else NULL
            elif slots[index] is NULL:
                slots[index] = self.item(
                    self._defaults(function, "__kwdefaults__") or {}, names[index]
                )
            fits &= slots[index] is not NULL
        if not fits:
            raise Break(f"the arguments don't fit {code.co_qualname}")
        slots += [tuple(args[count:])] * bool(code.co_flags & inspect.CO_VARARGS)
        return slots + [extra] * bool(code.co_flags & inspect.CO_VARKEYWORDS)

    def _drive(self, frame: Frame) -> Generator[Any, Any, Any]:
        """A real generator that interprets a generator's frame."""
        sent, thrown, handled = None, None, None
        while True:
            outer, self.handled, floor = self.handled, handled, len(self.frames)
            self.push(frame)
            try:
                if thrown is None:
                    frame.stack.append(sent)
                elif frame.code.instructions[frame.next - 2].name == "SEND":
                    raise Break("an error is thrown into `yield from`")
                else:
                    self.unwind(thrown, floor)
                value = self.finish(floor)
            finally:
                handled, self.handled = self.handled, outer
            if frame.current.name != "YIELD_VALUE":
                return value
            try:
                sent, thrown = (yield value), None
            except (Exception, GeneratorExit) as error:
                if self.is_finished:
                    raise
                thrown = error

    def closes_idly(self, generator: Generator[Any, Any, Any]) -> bool:
        """Whether it makes no difference when an abandoned generator is closed."""
        before, frames = (self.changes, self.recorder.calls, modes.current()), list(self.frames)
        try:
            generator.close()
        except Break:
            return False
        except Exception as error:
            if is_interrupt(error):
                raise
            return False
        finally:
            self.frames[:] = frames
        return before == (self.changes, self.recorder.calls, modes.current())

    def callback(self, function: Any) -> Callable[..., Any]:
        """A function for built-in code to call."""
        return functools.partial(self.do, function)

    def iterate(self, iterable: Any) -> Iterator[Any]:
        """An iterator for built-in code to consume."""
        if type(iterable) is tuple:
            return iter(iterable)
        iterator = self.do(iter, iterable)
        if values.is_builtin(type(iterator)) and id(iterator) not in self.handles:
            return iterator
        return self._pull(iterator)

    def _pull(self, iterator: Any) -> Iterator[Any]:
        while (item := self.do(next, iterator, NULL)) is not NULL:
            yield item
