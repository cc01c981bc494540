"""The `Python` and `PreDispatch` layers: modes and tensor subclasses that take over operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opweave.core.dispatch.arguments import split_arguments, tensors_in
from opweave.core.dispatch.mode_stacks import ModeKey, TorchDispatchMode, stack_for
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.overrides import by_precedence, without_overrides
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import AUTOCAST, AUTOGRAD, Key
from opweave.core.state import changed_keys, is_excluded
from opweave.core.tensor import Tensor

__all__ = ["ModeKey", "TorchDispatchMode", "below_python", "intercept", "modes_are_on", "stack_for"]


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
