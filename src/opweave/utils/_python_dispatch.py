"""Dispatch modes, under the name that PyTorch gives them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opweave.core.dispatch.modes import TorchDispatchMode, stack_for
from opweave.core.keys import Key
from opweave.core.tensor import Tensor

__all__ = ["TorchDispatchMode", "is_in_torch_dispatch_mode", "is_traceable_wrapper_subclass"]


def _get_current_dispatch_mode() -> TorchDispatchMode | None:
    return stack_for(Key.Python).top()


def _get_current_dispatch_mode_stack() -> list[TorchDispatchMode]:
    return list(stack_for(Key.Python).modes)


def is_in_torch_dispatch_mode() -> bool:
    return bool(stack_for(Key.Python).modes)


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
