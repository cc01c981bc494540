"""Switching the recording of gradients on and off, for one thread."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

from opweave._interrupts import atomic
from opweave.core.keys import AUTOGRAD, EXCLUDED_SHIFT, GRAD_MODE
from opweave.core.state import CPU_KEYS, is_grad_enabled, set_included, state

Function = TypeVar("Function", bound=Callable[..., Any])


def decorate(
    make_context: Callable[[], AbstractContextManager[Any]], function: Function
) -> Function:
    """`function` inside a new context for each call, or for each step if it is a generator."""

    @functools.wraps(function)
    def calling(*args: Any, **kwargs: Any) -> Any:
        with make_context():
            return function(*args, **kwargs)

    @functools.wraps(function)
    def stepping(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume, sent = generator.send, None
        while True:
            try:
                with make_context():
                    value = resume(sent)
            except StopIteration as stop:
                return stop.value
            try:
                resume, sent = generator.send, (yield value)
            except BaseException as error:  # noqa: BLE001
                resume, sent = generator.throw, error

    return stepping if inspect.isgeneratorfunction(function) else calling  # type: ignore[return-value]


class _Mode:
    """A context manager that is also a decorator, with or without parentheses."""

    def __new__(cls, mode: Any = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)

    def clone(self) -> Self:
        return type(self)()

    def __call__(self, function: Function) -> Function:
        return decorate(self.clone, function)  # type: ignore[arg-type]


class _FixedGradMode(_Mode):
    enabled: bool

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(is_grad_enabled())
        set_included(GRAD_MODE, self.enabled)

    @atomic
    def __exit__(self, *_: object) -> None:
        set_included(GRAD_MODE, self._outer[-1])
        del self._outer[-1]


class no_grad(_FixedGradMode):
    """Record nothing: results don't require grad."""

    enabled = False


class enable_grad(_FixedGradMode):
    """Record, even inside `no_grad`."""

    enabled = True


class set_grad_enabled(_Mode):
    """Set grad mode at once. As a context manager or a decorator, restore it afterwards."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"mode must be a bool, not {type(mode).__name__}")
        self.mode, self.prev = mode, is_grad_enabled()
        set_included(GRAD_MODE, mode)

    def clone(self) -> Self:
        return type(self)(self.mode)

    def __call__(self, function: Function) -> Function:
        set_included(GRAD_MODE, self.prev)
        return super().__call__(function)

    @atomic
    def __enter__(self) -> None:
        set_included(GRAD_MODE, self.mode)

    @atomic
    def __exit__(self, *_: object) -> None:
        set_included(GRAD_MODE, self.prev)


class inference_mode(_Mode):
    """Like `no_grad`, and the tensors made inside can never take part in autograd."""

    _TOUCHED = GRAD_MODE | AUTOGRAD << EXCLUDED_SHIFT

    def __init__(self, mode: bool = True) -> None:
        self.mode = mode
        self._outer: list[tuple[int, int]] = []

    def clone(self) -> Self:
        return type(self)(self.mode)

    def __enter__(self) -> None:
        self._outer.append((state.keys & self._TOUCHED, state.fresh_keys))
        if self.mode:
            self._set(AUTOGRAD << EXCLUDED_SHIFT, CPU_KEYS & ~AUTOGRAD)
        else:
            self._set(GRAD_MODE, CPU_KEYS)

    @atomic
    def __exit__(self, *_: object) -> None:
        keys, fresh_keys = self._outer[-1]
        del self._outer[-1]
        self._set(keys, fresh_keys)

    @atomic
    def _set(self, keys: int, fresh_keys: int) -> None:
        state.keys, state.fresh_keys = state.keys & ~self._TOUCHED | keys, fresh_keys
