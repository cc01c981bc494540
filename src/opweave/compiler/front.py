"""`compile`: the way in to capture and the backends."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakSet

from opweave.capture import marks
from opweave.capture.config import check_limit
from opweave.capture.program import Program
from opweave.capture.segments import Settings
from opweave.compiler import inductor_options, registry
from opweave.compiler.modules import OptimizedModule
from opweave.core.identity import IdentityMap
from opweave.nn.modules.module import Module

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")
_programs: WeakSet[Program] = WeakSet()
_of_modules: IdentityMap[_Kept] = IdentityMap()


class _Kept(list[Program]):
    """The latest programs of a function or module, so that compiling it again finds its graphs.

    Guards may lead back to a function, so it holds these itself, and they are collected together.
    """

    owner = 0  # its identity, since `functools.wraps` copies attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    shapes_spec: None = None,
) -> Any:
    """A function or module that gives the results of `model` from compiled graphs.

    With `fullgraph`, what can't be captured is an error. `dynamic` makes sizes and numbers
    symbolic at once, or never; by default they become so when they change. `mode` and `options`
    go to a custom backend. The built-in ones accept Inductor's, and have nothing to tune. `name`
    is for logs. With `isolate_recompiles`, no other call of `compile` shares the graphs.
    """
    if mode is not None and options is not None:
        raise RuntimeError("compile takes either mode or options, not both")
    if shapes_spec is not None:
        raise NotImplementedError("compile does not support shapes_spec: use mark_dynamic")
    if recompile_limit is not None:
        check_limit("recompile_limit", recompile_limit)
    backend = registry.lookup_backend(
        registry.get_default_backend() if backend is None else backend
    )
    if backend in registry.BUILT_IN.values():
        if mode not in (None, *_MODES):
            raise RuntimeError(f"Unrecognized mode={mode!r}: it is one of {', '.join(_MODES)}")
        _check_options(options or {})
    elif options or mode not in (None, "default"):
        backend = functools.partial(backend, **{"options": options} if options else {"mode": mode})
    dynamic = None if dynamic is None else bool(dynamic)
    settings = Settings(backend, bool(fullgraph), dynamic, recompile_limit, name)
    wrap = functools.partial(_compiled, settings, is_shared=not isolate_recompiles)

    def decorate(model: Any) -> Any:
        if not callable(model):
            raise RuntimeError(f"compile needs a function or a module, not {type(model).__name__}")
        if disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            return model
        if isinstance(model, OptimizedModule):
            model = model._orig_mod
        if isinstance(model, Module):
            return OptimizedModule(model, wrap)
        if isinstance(model, type) and issubclass(model, Module):
            model.forward = wrap(model.forward)  # type: ignore[method-assign]
            return model
        return wrap(model)

    return decorate if model is None else decorate(model)


def _check_options(options: dict[str, Any]) -> None:
    for key, value in options.items():
        name = str(key).replace("-", "_")
        if name in inductor_options.UNSUPPORTED:
            if value:
                raise NotImplementedError(f"compile does not support the option {key}")
        elif name not in inductor_options.INERT and name != "guard_filter_fn":
            close = difflib.get_close_matches(name, inductor_options.INERT, 1)
            hint = "".join(f": did you mean {each}?" for each in close)
            raise RuntimeError(f"Unexpected optimization option {key}{hint}")


def _kept_for(function: Any) -> _Kept:
    is_function = isinstance(function, FunctionType)
    kept = vars(function).get("_compiled_programs") if is_function else _of_modules.get(function)
    if type(kept) is not _Kept or kept.owner != id(function):
        kept = _Kept()
        kept.owner = id(function)
        if is_function:
            function._compiled_programs = kept
        elif isinstance(function, Module):  # whose attributes would be saved with it
            _of_modules[function] = kept
    return kept


def _compiled(settings: Settings, function: Any, is_shared: bool = True) -> Callable[..., Any]:
    kept = _kept_for(function) if is_shared else _Kept()
    if (program := next((each for each in kept if each.settings == settings), None)) is None:
        _programs.add(program := Program(settings))
        kept[:] = *kept[-3:], program

    @functools.wraps(function, updated=("__dict__",) * isinstance(function, FunctionType))
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return program(function, args, kwargs)

    marks.treatments[compiled] = marks.Treatment.UNWRAP
    return compiled


def reset() -> None:
    """Forget all compiled graphs, and which sizes were seen to change."""
    for program in list(_programs):
        program.reset()
