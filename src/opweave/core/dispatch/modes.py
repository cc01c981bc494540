"""The `Python` and `PreDispatch` layers: modes and tensor subclasses that take over operators."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from opweave.core.dispatch.arguments import split_arguments, tensors_in
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.overrides import by_precedence, without_overrides
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import AUTOCAST, AUTOGRAD, Key
from opweave.core.state import changed_keys, is_excluded, set_included, state
from opweave.core.tensor import Tensor


class ModeKey(enum.Enum):
    """The role of one of opweave's own modes."""

    FUNCTIONAL = enum.auto()
    PROXY = enum.auto()
    FAKE = enum.auto()


class TorchDispatchMode:
    """Inside `with`, gets every operator that this thread calls, after autograd has seen it."""

    supports_higher_order_operators = False
    _mode_key: ModeKey | None = None
    # `Key.PreDispatch` for a mode that wants operators before autograd, with composites whole.
    _dispatch_key: Key | None = None

    def __init__(self, _dispatch_key: Key | None = None) -> None:
        self._dispatch_key = _dispatch_key

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Self:
        stack_for(self._dispatch_key or Key.Python).push(self)
        return self

    def __exit__(self, *_: object) -> None:
        stack_for(self._dispatch_key or Key.Python).remove(self)


class ModeStack:
    """One thread's modes for one key, which the thread includes while there are any."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self.modes: list[TorchDispatchMode] = []

    def push(self, mode: TorchDispatchMode) -> None:
        self.modes.append(mode)
        set_included(self.key.bit, True)

    def remove(self, mode: TorchDispatchMode) -> TorchDispatchMode:
        del self.modes[max(i for i, each in enumerate(self.modes) if each is mode)]
        set_included(self.key.bit, bool(self.modes))
        return mode

    def top(self) -> TorchDispatchMode | None:
        return self.modes[-1] if self.modes else None

    def find(self, mode_key: ModeKey | None) -> TorchDispatchMode | None:
        return next((each for each in reversed(self.modes) if each._mode_key is mode_key), None)

    def count(self) -> int:
        return len(self.modes)

    def pop(self) -> TorchDispatchMode:
        if not self.modes:
            raise AssertionError(f"the {self.key.name} stack has no mode to pop")
        return self.remove(self.modes[-1])

    @contextmanager
    def popped(self) -> Iterator[TorchDispatchMode]:
        mode = self.pop()
        try:
            yield mode
        finally:
            self.push(mode)


class PreDispatchStack(ModeStack):
    """Has one slot for the proxy mode and one above it for the functional mode.

    Any other mode, such as a schema checker, must be alone.
    """

    def push(self, mode: TorchDispatchMode) -> None:
        slots = (ModeKey.PROXY, ModeKey.FUNCTIONAL)
        roles = [each._mode_key for each in (*self.modes, mode)]
        if self.modes and (len(set(roles)) < len(roles) or not set(roles) <= set(slots)):
            raise AssertionError(
                f"{type(mode).__name__} can't join {[type(each).__name__ for each in self.modes]}: "
                "the pre-dispatch stack holds one proxy and one functional mode, or one other"
            )
        super().push(mode)
        self.modes.sort(key=lambda each: each._mode_key is ModeKey.FUNCTIONAL)


def stack_for(key: Key) -> ModeStack:
    if key not in state.mode_stacks:
        state.mode_stacks[key] = (PreDispatchStack if key is Key.PreDispatch else ModeStack)(key)
    stack: ModeStack = state.mode_stacks[key]
    return stack


def below_python() -> changed_keys:
    """What a handler calls is not seen by the layers that have had their turn."""
    return changed_keys(exclude=AUTOGRAD | AUTOCAST | Key.ADInplaceOrView.bit)


def intercept(
    op: Any,
    key: Key,
    tensors: Iterable[Tensor],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    default: Callable[[Any, tuple[type, ...]], Any],
) -> Any:
    """Offer a call to the top mode, then to the arguments that have a `__torch_dispatch__`.

    Each is served by the rule that `op` has for its class, or else by `default`.
    """
    overriders = by_precedence(each for each in tensors if each._class_keys & Key.Python.bit)
    types, stack = tuple(map(type, overriders)), stack_for(key)
    if stack.modes:
        with stack.popped() as mode, without_overrides():
            rule = op.python_rule(type(mode))
            result = rule(mode, *args, **kwargs) if rule else default(mode, types)
        if result is not NotImplemented:
            return result
    for overrider in overriders:
        with without_overrides():
            rule = op.python_rule(type(overrider))
            result = rule(*args, **kwargs) if rule else default(overrider, types)
        if result is not NotImplemented:
            return result
    raise TypeError(f"every __torch_dispatch__ returned NotImplemented for {op}: {list(types)}")


def _handle(op: OpOverload, key: Key, values: Sequence[Any]) -> Any:
    args, kwargs = split_arguments(op._schema, values)

    def default(handler: Any, types: tuple[type, ...]) -> Any:
        return handler.__torch_dispatch__(op, types, args, kwargs)

    result = intercept(op, key, tensors_in(values), args, kwargs, default)
    returns = op._schema.returns
    if len(returns) > 1:
        return tuple(result)
    if returns and returns[0].is_write and op.written:
        return values[op.written[0]]
    return list(result) if returns and returns[0].type.is_list_like() else result


def _build_python(op: OpOverload, keys: int) -> Kernel:
    def kernel(*args: Any) -> Any:
        with below_python():
            return _handle(op, Key.Python, args)

    return kernel


def _build_pre_dispatch(op: OpOverload, keys: int) -> Kernel | None:
    # Excluding `Python` turns every mode off. A route can't see that, so the kernel looks.
    def kernel(*args: Any) -> Any:
        if modes_are_on(Key.PreDispatch):
            return _handle(op, Key.PreDispatch, args)
        return op.routes[keys](*args)

    return kernel


def modes_are_on(key: Key) -> bool:
    return bool(stack_for(key).modes) and not is_excluded(Key.Python.bit)


register_fallback(Key.Python.bit, Layer(_build_python))
register_fallback(Key.PreDispatch.bit, Layer(_build_pre_dispatch))
