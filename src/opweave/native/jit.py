"""From a kernel's Python function to a builtin: trace, compile or fetch, load."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, ParamSpec

from opweave.native import cache, llvm, runtime
from opweave.native.arguments import BODY, ENTRY, trace_kernel
from opweave.native.fingerprint import fingerprint
from opweave.native.locks import renewed_lock
from opweave.native.targets import compiling_for, current_target, forced_name, host_targets
from opweave.native.values import Operand

Specialisation = ParamSpec("Specialisation")
Compiled = Callable[..., Any]

_METH_FASTCALL = 0x80
_MAX_REMEMBERED = 4096


class Statistics(NamedTuple):
    """This process's work so far (`loaded` counts disk cache hits), and the cache's contents."""

    compiled: int
    loaded: int
    compile_seconds: float
    cache_folder: str
    cache_entries: int
    cache_bytes: int


class _Counters:
    compiled = 0
    loaded = 0
    seconds = 0.0


_builtins: dict[str, Compiled] = {}
body_addresses: dict[Compiled, int] = {}
_building = renewed_lock()


def statistics() -> Statistics:
    sizes = cache.entry_sizes()
    done = (_Counters.compiled, _Counters.loaded, _Counters.seconds)
    return Statistics(*done, cache.folder(), len(sizes), sum(sizes))


def _object_code(key: str | None, source: Callable[[], str]) -> bytes:
    if key is not None and (code := cache.read(key)) is not None:
        _Counters.loaded += 1
        return code
    start, target = time.perf_counter(), current_target()
    code = llvm.translate(source(), target.triple, target.cpu)
    _Counters.compiled += 1
    _Counters.seconds += time.perf_counter() - start
    if key is not None:
        cache.write(key, code)
    return code


@functools.cache
def _runtime_symbols() -> dict[str, int]:
    with compiling_for(host_targets()[-1]) as target:
        code = _object_code(fingerprint("runtime", target, llvm.version()), runtime.source)
    imports = runtime.imports()
    exports = llvm.load(code, imports, runtime.EXPORTS)
    ctypes.CFUNCTYPE(None)(exports["opweave_initialize"])()
    return imports | exports


@functools.cache
def _denormal_switch() -> Callable[[bool], int]:
    with _building:
        routine = _runtime_symbols()["opweave_flush_denormals"]
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(routine)


def set_flush_denormal(mode: bool) -> bool:
    """Set whether this thread, and the workers when they work for it, treat denormals as zero.

    Threads that it starts later inherit the setting. Returns True: every target supports it.
    """
    if not isinstance(mode, bool):
        raise TypeError(f"set_flush_denormal expects a bool, not {type(mode).__name__}")
    _denormal_switch()(mode)
    return True


@contextmanager
def _with_denormals() -> Iterator[None]:
    """Constants are folded while compiling, and the code outlives this thread's setting."""
    switch = _denormal_switch()
    was_flushing = bool(switch(False))
    try:
        yield
    finally:
        switch(was_flushing)


def _as_builtin(name: str, entry: int) -> Compiled:
    title = ctypes.create_string_buffer(name.encode())
    definition = (ctypes.c_size_t * 4)(ctypes.addressof(title), entry, _METH_FASTCALL, 0)
    # CPython reads the definition even while freeing the builtin, so it must never be freed.
    llvm.keep_forever((title, definition))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(definition, None, None)


class Kernel(Generic[Specialisation]):
    """A family of native functions. Calling it with a specialisation returns one of them."""

    def __init__(self, function: Callable[Specialisation, Operand | None]) -> None:
        functools.update_wrapper(self, function)
        self._function: Callable[..., Operand | None] = function
        self._remembered: dict[object, Compiled] = {}

    def __call__(self, *args: Specialisation.args, **kwargs: Specialisation.kwargs) -> Compiled:
        key = (forced_name.get(), args, *kwargs.items()) if kwargs else (forced_name.get(), args)
        compiled = self._remembered.get(key)
        if compiled is None:
            if len(self._remembered) >= _MAX_REMEMBERED:  # fresh closures make endless keys
                self._remembered.clear()
            compiled = self._remembered.setdefault(key, self._build(args, kwargs))
        return compiled

    def assembly(
        self, target: str, /, *args: Specialisation.args, **kwargs: Specialisation.kwargs
    ) -> str:
        """The assembly text of a specialisation for any target, runnable here or not."""
        with compiling_for(target) as chosen:
            source = self._source(args, kwargs)
        return llvm.translate(source, chosen.triple, chosen.cpu, assembly=True).decode()

    def _source(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        return trace_kernel(self._function.__name__, lambda: self._function(*args, **kwargs))

    def _build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
        with _building, _with_denormals():
            key = fingerprint(self._function, args, kwargs, current_target(), llvm.version())
            if key in _builtins:
                return _builtins[key]
            code = _object_code(key, lambda: self._source(args, kwargs))
            symbols = llvm.load(code, _runtime_symbols(), [ENTRY, BODY])
            compiled = _as_builtin(self._function.__name__, symbols[ENTRY])
            body_addresses[compiled] = symbols[BODY]
            if key is not None:
                _builtins[key] = compiled
            return compiled


def kernel(function: Callable[Specialisation, Operand | None]) -> Kernel[Specialisation]:
    """Make a kernel from a function that is traced once for each value of its arguments.

    Those arguments are hashable and fixed at compile time; equal ones share a kernel. The body
    declares run-time arguments with `array_arg` and `scalar_arg`, and may return a scalar.
    """
    return Kernel(function)
