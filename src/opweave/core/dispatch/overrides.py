"""`__torch_function__`: modes and argument types that take over a public function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

from opweave._interrupts import atomic
from opweave.core.keys import FUNCTION_MODE, OVERRIDES_FUNCTIONS
from opweave.core.state import changed_keys, is_excluded, set_included, state
from opweave.core.tensor import Tensor, disabled_torch_function

Function = TypeVar("Function", bound=Callable[..., Any])
OVERRIDES = OVERRIDES_FUNCTIONS | FUNCTION_MODE
_PLAIN = frozenset({Tensor, int, float, bool, str, type(None)})


def has_function_mode() -> bool:
    return bool(state.keys & FUNCTION_MODE) and not is_excluded(FUNCTION_MODE)


def _candidates(values: Iterable[Any], depth: int = 2) -> Iterable[Any]:
    for value in values:
        if type(value) in _PLAIN:
            continue
        handler = getattr(type(value), "__torch_function__", disabled_torch_function)
        if handler is not disabled_torch_function:
            yield value
        elif depth and isinstance(value, list | tuple):
            yield from _candidates(value, depth - 1)
        elif depth and isinstance(value, slice):
            yield from _candidates((value.start, value.stop, value.step), 0)


def by_precedence(values: Iterable[Any]) -> list[Any]:
    """One value of each type, from left to right but with subclasses before their bases."""
    found: list[Any] = []
    for value in values:
        if all(type(value) is not type(each) for each in found):
            bases = (i for i, each in enumerate(found) if isinstance(value, type(each)))
            found.insert(next(bases, len(found)), value)
    return found


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    """Whether a mode or one of the arguments takes over a call with these arguments."""
    if has_function_mode():
        return True
    return not is_excluded(OVERRIDES_FUNCTIONS) and any(True for _ in _candidates(relevant_args))


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Hand a call to the innermost mode, or else to the arguments that override it."""
    overriders = by_precedence(
        () if is_excluded(OVERRIDES_FUNCTIONS) else _candidates(relevant_args)
    )
    types = tuple(map(type, overriders))
    if has_function_mode():
        mode = _pop_mode()
        try:
            result = mode.__torch_function__(public_api, types, args, kwargs)
        finally:
            _push_mode(mode)
        if result is not NotImplemented:
            return result
    for overrider in overriders:
        result = overrider.__torch_function__(public_api, types, args, kwargs)
        if result is not NotImplemented:
            return result
    name = getattr(public_api, "__name__", public_api)
    raise TypeError(f"no implementation found for '{name}' on the types {list(types)}")


def _all_plain(values: Iterable[Any]) -> bool:
    """A quick proof that nothing overrides, which covers parameters and lists of sizes."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN or (isinstance(value, Tensor) and not value._keys & OVERRIDES_FUNCTIONS):
            continue
        if not (kind in (tuple, list) and _PLAIN.issuperset(map(type, value))):
            return False
    return True


def overridable(function: Function) -> Function:
    """Let `__torch_function__` take over a function that is written by hand."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        if (state.keys & FUNCTION_MODE or not _all_plain(values)) and has_torch_function(values):
            return handle_torch_function(public, values, *args, **kwargs)
        return function(*args, **kwargs)

    return public  # type: ignore[return-value]


def without_overrides() -> changed_keys:
    return changed_keys(exclude=OVERRIDES)


def without_subclass_overrides() -> changed_keys:
    return changed_keys(exclude=OVERRIDES_FUNCTIONS)


@atomic
def _push_mode(mode: TorchFunctionMode) -> None:
    state.function_modes += [mode]
    set_included(FUNCTION_MODE, True)


@atomic
def _pop_mode() -> TorchFunctionMode:
    mode: TorchFunctionMode = state.function_modes[-1]
    del state.function_modes[-1]
    set_included(FUNCTION_MODE, state.function_modes != [])
    return mode


class TorchFunctionMode:
    """Inside `with`, gets every call that this thread makes to a public function or method."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    @atomic
    def __exit__(self, *_: object) -> None:
        _pop_mode()
