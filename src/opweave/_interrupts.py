"""Keeps Ctrl-C, and the exceptions of other signal handlers, from leaving work half done.

CPython runs a handler at three kinds of place: as a function starts or a generator resumes, at the
end of a loop's round, and after a call of a function that is written in C.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` takes a millisecond to import
import functools
import importlib
import opcode
import sys
import threading
from collections.abc import Callable, Generator, Iterator, MutableMapping, Sequence
from contextlib import ContextDecorator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FrameType, ModuleType, TracebackType
from typing import Any, Generic, ParamSpec, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Name = TypeVar("Name")
Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")
Handler = Callable[[int, FrameType | None], object]

# The argument of `RESUME` after `yield from`, the one kind that looks for no signals.
_QUIET_RESUME = 2


def atomic(function: Function) -> Function:
    """Run no handler as `function` starts, or else an `__exit__` could be skipped altogether.

    None runs inside it either, provided that it has no loop and calls only atomic functions.
    """
    code = bytearray(function.__code__.co_code)
    code[2 * code[::2].index(opcode.opmap["RESUME"]) + 1] = _QUIET_RESUME
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


class Scope(ContextDecorator, Generic[Value]):
    def __init__(self, begin: Callable[[], Generator[Value, None, None]]) -> None:
        self._begin, self._steps = begin, begin()

    def _recreate_cm(self) -> Scope[Value]:
        return Scope(self._begin)

    def __enter__(self) -> Value:
        try:
            return next(self._steps)
        except BaseException:
            self._steps.close()
            raise

    @atomic
    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._steps.close()


def scope(
    steps: Callable[Parameters, Iterator[Value]],
) -> Callable[Parameters, Scope[Value]]:
    """Like `contextmanager`, for a `finally` that must run at once whenever an interrupt comes.

    The generator does not see the block's exceptions.
    """

    @functools.wraps(steps)
    def begin(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Scope[Value]:
        return Scope(lambda: steps(*args, **kwargs))  # type: ignore[arg-type, return-value]

    return begin


class Undo:
    """Steps that run, last first, as its block ends. Each must do no harm if it runs twice."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def callback(self, step: Callable[..., object], *args: object) -> None:
        self._steps.append(functools.partial(step, *args))

    def set_item(self, table: MutableMapping[Name, Value], name: Name, value: Value) -> None:
        """Change an entry until the block ends."""
        if name in table:
            self.callback(table.__setitem__, name, table[name])
        else:
            self.callback(table.pop, name, None)
        table[name] = value

    def _finish(self) -> None:
        while self._steps:
            self._steps[-1]()
            self._steps.pop()

    def __enter__(self) -> Undo:
        return self

    @atomic
    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self._finish()
        except BaseException:
            self._finish()
            raise


class _Postponer:
    """Stands in for a handler, and keeps its signals while it `holds`."""

    holds = False

    def __init__(self, handler: Handler, kept: list[Callable[[], object]]) -> None:
        self.handler, self._kept = handler, kept

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _Postponer.holds:
            self._kept.append(functools.partial(self.handler, number, frame))
        else:
            self.handler(number, frame)


@scope
def uninterrupted() -> Iterator[None]:
    """Hold back all handlers until the block ends, for work that can't be undone or repeated."""
    if _Postponer.holds or threading.current_thread() is not threading.main_thread():
        yield
        return
    kept: list[Callable[[], object]] = []
    handlers = {number: _signal.getsignal(number) for number in range(1, _signal.NSIG)}
    handled = [number for number, handler in handlers.items() if callable(handler)]
    try:
        _Postponer.holds = True
        for number in handled:
            _signal.signal(number, _Postponer(handlers[number], kept))
        yield
    finally:
        try:
            for number in handled:
                if isinstance(_signal.getsignal(number), _Postponer):  # unless the block set one
                    _signal.signal(number, handlers[number])
        finally:
            _Postponer.holds = False
        for deliver in kept:
            deliver()


_finished: dict[str, ModuleType] = {}


def imported(name: str, package: str | None = None) -> ModuleType:
    """`import_module`, which an interrupt could leave holding the lock that all imports need."""
    if name in _finished and name in sys.modules:
        return sys.modules[name]
    with uninterrupted():
        return importlib.import_module(name, package)


class _WholeLoader(SourceFileLoader):
    """Runs a module to its end and only once, since a second run would declare its operators again.

    Python forgets a module if an exception comes before its import has returned.
    """

    _has_run = False

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        self._has_run = self.name in _finished
        return _finished.get(self.name)

    def exec_module(self, module: ModuleType) -> None:
        if not self._has_run:
            with uninterrupted():
                super().exec_module(module)
                _finished[self.name] = sys.modules.get(self.name, module)  # it may replace itself


class _WholeFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name.startswith("opweave.") else None
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _WholeLoader(name, spec.loader.path)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _WholeFinder())
