"""Dispatch modes, under the name that PyTorch gives them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.modes import TorchDispatchMode, stack_for
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import Key
from opweave.core.tensor import Tensor

__all__ = [
    "TorchDispatchMode",
    "is_in_torch_dispatch_mode",
    "is_traceable_wrapper_subclass",
    "return_and_correct_aliasing",
]


def _get_current_dispatch_mode() -> TorchDispatchMode | None:
    return stack_for(Key.Python).top()


def _get_current_dispatch_mode_stack() -> list[TorchDispatchMode]:
    return list(stack_for(Key.Python).modes)


def is_in_torch_dispatch_mode() -> bool:
    return bool(stack_for(Key.Python).modes)


def _push_mode(mode: TorchDispatchMode) -> None:
    stack_for(mode._dispatch_key or Key.Python).push(mode)


def _pop_mode(k: Key | None = None) -> TorchDispatchMode:
    return stack_for(k or Key.Python).pop()


def _pop_mode_temporarily(k: Key | None = None) -> AbstractContextManager[TorchDispatchMode]:
    return stack_for(k or Key.Python).popped()


@contextmanager
def _disable_current_modes() -> Iterator[None]:
    with ExitStack() as popped:
        for stack in (stack_for(Key.PreDispatch), stack_for(Key.Python)):
            while stack.modes:
                popped.enter_context(stack.popped())
        yield


def is_traceable_wrapper_subclass(t: Any) -> bool:
    """Whether `t` is a tensor that can list the tensors that it is made of."""
    protocol = ("__tensor_flatten__", "__tensor_unflatten__")
    return isinstance(t, Tensor) and all(hasattr(t, name) for name in protocol)


def return_and_correct_aliasing(
    func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any] | None, out: Any
) -> Any:
    """The result of a wrapper subclass's `__torch_dispatch__`, aliased as the schema promises.

    Views take the storage of their source, and a written argument is returned as itself.
    """
    schema = func._schema
    given = dict(zip((each.name for each in schema.arguments), args, strict=False))
    given.update(kwargs or {})
    if func.is_view:
        for view in tensors_in([out]):
            if view._array is None and args[0]._array is None:
                view._storage = args[0].untyped_storage()
        return out
    if Tag.inplace_view in func.tags:
        args[0]._shape, args[0]._strides, args[0]._offset = out._shape, out._strides, out._offset
    owners = schema.declared.aliased_return_names()
    if len(owners) > 1:
        return tuple(given[name] if name else each for name, each in zip(owners, out, strict=True))
    return given[owners[0]] if owners and owners[0] else out
