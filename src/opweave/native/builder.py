"""The state of a trace: LLVM IR as text, with the scopes that values live in."""

from __future__ import annotations

import builtins
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from opweave.native.types import Type


class TraceError(RuntimeError):
    """The kernel language was used in a way that has no meaning in native code."""


class Module:
    """One unit of compilation."""

    def __init__(self, title: str = "runtime") -> None:
        self.title = title
        self.globals: dict[str, str] = {}
        self.subroutines: dict[Hashable, Any] = {}
        self._numbers = itertools.count()
        self._constants: dict[str, str] = {}

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def constant(self, initializer: str) -> str:
        if initializer not in self._constants:
            name = self._constants[initializer] = self.fresh("@constant")
            self.globals[name] = f"{name} = private constant {initializer}"
        return self._constants[initializer]

    def string(self, text: str) -> str:
        data = text.encode(errors="replace") + b"\0"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        return self.constant(f'[{len(data)} x i8] c"{escaped}"')

    def symbol(self, name: str) -> str:
        """The address of something defined elsewhere in the process."""
        self.globals.setdefault(f"@{name}", f"@{name} = external global i8")
        return f"@{name}"

    def __str__(self) -> str:
        return "\n".join(self.globals.values())


class Scope:
    """A block of the kernel. Its values and resources end with it."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.is_open = True
        self.cleanups: list[Callable[[], object]] = []


class Function:
    """A function being traced. It returns null, or the address of an error to raise.

    With a `parent` it is the body of a parallel loop, and receives the parent's values
    that it uses in a record at `%captured`.
    """

    def __init__(self, module: Module, name: str, parent: Function | None = None) -> None:
        self.module, self.name, self.parent = module, name, parent
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.scopes = [Scope(self)]
        self.captures: dict[str, tuple[Type, int]] = {}
        self.captured_bytes = 0
        self.last_branch = (-1, "")  # where the latest `when` ended, and its closing label

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def assign(self, instruction: str) -> str:
        name = self.module.fresh("%v")
        self.lines.append(f"{name} = {instruction}")
        return name

    def allocate(self, size: int, alignment: int = 64) -> str:
        return self.allocate_as(f"[{size} x i8], align {alignment}")

    def allocate_as(self, llvm_type: str) -> str:
        name = self.module.fresh("%v")
        self.prologue.append(f"{name} = alloca {llvm_type}")
        return name

    def labels(self, count: int) -> list[str]:
        return [self.module.fresh("block") for _ in range(count)]

    def jump(self, destination: str, then_start: str) -> None:
        self.lines += [f"br label %{destination}", f"{then_start}:"]

    def branch(self, condition: str, taken: str, otherwise: str) -> None:
        """Branch on `condition` and continue tracing in the `taken` block."""
        self.lines += [f"br i1 {condition}, label %{taken}, label %{otherwise}", f"{taken}:"]

    def reach(self, name: str, type: Type, scope: Scope) -> str:
        """Make the value called `name` usable here, capturing it if it belongs to a parent."""
        if not scope.is_open:
            raise TraceError("a value was used after its block ended; carry it out in a Var")
        if scope.function is not self and name not in self.captures:
            if self.parent is None:
                raise TraceError("a subroutine can only use values that are passed as arguments")
            self.parent.reach(name, type, scope)
            self.captures[name] = (type, self.captured_bytes)
            place = self.module.fresh("%v")
            self.prologue += [
                f"{place} = getelementptr i8, ptr %captured, i64 {self.captured_bytes}",
                f"{name} = load {type.llvm}, ptr {place}, align 8",
            ]
            self.captured_bytes += -(-type.bits * type.lanes // 64) * 8
        return name

    def open_scope(self) -> Scope:
        self.scopes.append(Scope(self))
        return self.scopes[-1]

    def close_scope(self, scope: Scope) -> None:
        if current() is not self or self.scopes[-1] is not scope:
            raise TraceError("a native loop was left with Python's break or return")
        for cleanup in reversed(scope.cleanups):
            cleanup()
        self.scopes.pop().is_open = False

    def fail_if(self, condition: str, error: str) -> None:
        failed, passed = self.labels(2)
        self.branch(condition, failed, passed)
        for scope in reversed(self.scopes):
            for cleanup in reversed(scope.cleanups):
                cleanup()
        self.lines += [f"ret ptr {error}", f"{passed}:"]

    def propagate(self, error: str) -> None:
        self.fail_if(self.assign(f"icmp ne ptr {error}, null"), error)

    def finish(self, parameters: str, result: str = "null", *, exported: bool = False) -> None:
        self.close_scope(self.scopes[0])
        linkage, inlining = ("", "") if exported else ("internal ", " noinline")
        header = f"define {linkage}ptr {self.name}({parameters}) nounwind{inlining} {{"
        body = [header, *self.prologue, *self.lines, f"ret ptr {result}", "}"]
        self.module.globals[self.name] = "\n".join(body)


class _Tracing(threading.local):
    function: Function | None = None


_tracing = _Tracing()


def current() -> Function:
    if _tracing.function is None:
        raise TraceError("the kernel language can only be used inside a @kernel function")
    return _tracing.function


def error_record(message: str, error: type[Exception]) -> str:
    if getattr(builtins, error.__name__, None) is not error:
        raise TypeError(f"kernels can only raise built-in exceptions, not {error.__name__}")
    module = current().module
    exception, text = module.symbol(f"PyExc_{error.__name__}"), module.string(message)
    return module.constant(f"[2 x ptr] [ptr {exception}, ptr {text}]")


def switch_to(function: Function | None) -> None:
    _tracing.function = function


@contextmanager
def tracing(function: Function) -> Iterator[Function]:
    previous = _tracing.function
    switch_to(function)
    try:
        yield function
    finally:
        switch_to(previous)
