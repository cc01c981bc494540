"""Running one function's frame in Python, while the functions that it calls are compiled."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

from opweave.capture.bytecode.decoding import decode
from opweave.capture.bytecode.frames import NULL, Frame, is_library
from opweave.capture.bytecode.machine import Machine
from opweave.capture.errors import Break
from opweave.nn.modules.module import Module

Caller = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


class _Delegating(Machine):
    def __init__(self, frame: Frame, call: Caller) -> None:
        super().__init__([frame])
        self._call = call

    def enter(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Module) or (
            isinstance(function, FunctionType | MethodType) and not is_library(function.__module__)
        ):
            return super().enter(self._call, (function, args, kwargs), {})
        return super().enter(function, args, kwargs)


def _frame(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Frame | None:
    """The frame at the start of a call, unless only Python can make it."""
    if type(function) is MethodType:
        return _frame(function.__func__, (function.__self__, *args), kwargs)
    if type(function) is not FunctionType or inspect.isgeneratorfunction(function):
        return None
    # A copy without attributes, since `__wrapped__` and `__signature__` describe another function.
    closure = function.__closure__ or ()
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, closure)
    bare.__kwdefaults__ = function.__kwdefaults__
    try:
        code, bound = decode(function.__code__), inspect.signature(bare).bind(*args, **kwargs)
    except (Break, TypeError):
        return None
    bound.apply_defaults()
    own = code.slot_names[: len(code.slot_names) - len(closure)]
    slots = [*(bound.arguments.get(name, NULL) for name in own), *closure]
    return Frame(code, function.__globals__, slots, [], 0)


def run_frame(function: Any, args: Sequence[Any], kwargs: dict[str, Any], call: Caller) -> Any:
    """Call a function, and give `call` its own calls of the user's functions and of modules."""
    frame = _frame(function, args, kwargs)
    return function(*args, **kwargs) if frame is None else _Delegating(frame, call).finish()
