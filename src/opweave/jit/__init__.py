"""TorchScript's decorators and probes. There is no TorchScript: code always runs as Python."""

import builtins
import types
import typing
from collections.abc import Callable
from typing import Any, Final, TypeVar

from opweave.core.unsupported import unsupported
from opweave.futures import Future
from opweave.jit import annotations as annotations

__all__ = [
    "Final",
    "Future",
    "annotate",
    "export",
    "fork",
    "ignore",
    "is_scripting",
    "is_tracing",
    "isinstance",
    "script",
    "unused",
    "wait",
]
Marked = TypeVar("Marked")

ScriptModule = unsupported("jit.ScriptModule")
ScriptFunction = unsupported("jit.ScriptFunction")
trace = unsupported("jit.trace")
trace_module = unsupported("jit.trace_module")
freeze = unsupported("jit.freeze")
save = unsupported("jit.save")
load = unsupported("jit.load")


class TracerWarning(Warning):
    """Never issued: it is here for the filters that name it."""


def is_scripting() -> bool:
    return False


def is_tracing() -> bool:
    return False


def script(obj: Marked) -> Marked:
    """Return the function, class or module unchanged. It runs as Python and can't be saved."""
    return obj


# These only tell a TorchScript compiler what to do with their argument.
export = script_method = unused = interface = script_if_tracing = _script_if_tracing = (
    _overload_method
) = script


def ignore(drop: Any = False, **options: Any) -> Any:
    """Leave a function as Python, which all of them are. Usable with or without arguments."""
    return drop if callable(drop) else script


def annotate(the_type: Any, the_value: Marked) -> Marked:  # noqa: ARG001  # for TorchScript
    return the_value


def fork(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
    """Call `func` now, as PyTorch does outside TorchScript."""
    future: Future[Any] = Future()
    future.set_result(func(*args, **kwargs))
    return future


def wait(future: Future[Any]) -> Any:
    return future.wait()


def isinstance(obj: Any, target_type: Any) -> bool:
    """Python's `isinstance`, which also looks inside containers, as in `List[Tensor]`."""
    origin, inner = typing.get_origin(target_type), typing.get_args(target_type)
    if type(target_type) is tuple or origin in (typing.Union, types.UnionType):
        return any(isinstance(obj, each) for each in inner or target_type)
    if not builtins.isinstance(obj, origin or target_type):
        return False
    if origin is dict:
        return not inner or all(all(map(isinstance, item, inner)) for item in obj.items())
    if origin is tuple and Ellipsis not in inner:
        return len(obj) == len(inner) and all(map(isinstance, obj, inner))
    return not inner or all(isinstance(item, inner[0]) for item in obj)
