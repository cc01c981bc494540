"""`compile`: the way in to capture and the backends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakSet

from opweave.capture import marks
from opweave.capture.program import Program, config
from opweave.capture.segments import Settings
from opweave.compiler import registry
from opweave.compiler.modules import OptimizedModule
from opweave.core.identity import IdentityMap
from opweave.nn.modules.module import Module

__all__ = ["compile", "config", "reset"]

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
_programs: WeakSet[Program] = WeakSet()
# So that compiling a function or module again finds its graphs.
_shared: IdentityMap[list[Program]] = IdentityMap()


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """A function or module that gives the results of `model` from compiled graphs.

    With `fullgraph`, what can't be captured is an error. `dynamic` makes sizes and numbers
    symbolic at once, or never; by default they become so when they change. `mode` and `options`
    go to a custom backend, and the built-in ones have nothing to tune.
    """
    if mode is not None and options is not None:
        raise RuntimeError("compile takes either mode or options, not both")
    backend = registry.lookup_backend(backend)
    if backend in registry.BUILT_IN.values():
        if mode not in (None, *_MODES):
            raise RuntimeError(f"Unrecognized mode={mode!r}: it is one of {', '.join(_MODES)}")
    elif options or mode not in (None, "default"):
        backend = functools.partial(backend, **{"options": options} if options else {"mode": mode})
    settings = Settings(backend, bool(fullgraph), None if dynamic is None else bool(dynamic))

    def decorate(model: Any) -> Any:
        if not callable(model):
            raise RuntimeError(f"compile needs a function or a module, not {type(model).__name__}")
        if disable:
            return model
        if isinstance(model, OptimizedModule):
            model = model._orig_mod
        if isinstance(model, Module):
            return OptimizedModule(model, functools.partial(_compiled, settings))
        if isinstance(model, type) and issubclass(model, Module):
            model.forward = _compiled(settings, model.forward)  # type: ignore[method-assign]
            return model
        return _compiled(settings, model)

    return decorate if model is None else decorate(model)


def _program_for(function: Any, settings: Settings) -> Program:
    programs = _shared.get(function) or []
    for program in programs:
        if program.settings == settings:
            return program
    _programs.add(program := Program(settings))
    if isinstance(function, FunctionType | Module):
        _shared[function] = [*programs[-3:], program]
    return program


def _compiled(settings: Settings, function: Any) -> Callable[..., Any]:
    program = _program_for(function, settings)

    @functools.wraps(function, updated=("__dict__",) * isinstance(function, FunctionType))
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return program(function, args, kwargs)

    marks.treatments[compiled] = marks.Treatment.UNWRAP
    return compiled


def reset() -> None:
    """Forget all compiled graphs, and which sizes were seen to change."""
    for program in list(_programs):
        program.reset()
