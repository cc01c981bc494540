"""TorchScript's decorators and probes. There is no TorchScript: code always runs as Python."""

from typing import Any, Final, TypeVar

from opweave.core.unsupported import unsupported
from opweave.jit import annotations as annotations

__all__ = [
    "Final",
    "annotate",
    "export",
    "ignore",
    "is_scripting",
    "is_tracing",
    "script",
    "unused",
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
export = unused = interface = script_if_tracing = _script_if_tracing = _overload_method = script


def ignore(drop: Any = False, **options: Any) -> Any:
    """Leave a function as Python, which all of them are. Usable with or without arguments."""
    return drop if callable(drop) else script


def annotate(the_type: Any, the_value: Marked) -> Marked:
    return the_value
