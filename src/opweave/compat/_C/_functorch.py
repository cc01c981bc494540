"""The names of `torch._C._functorch` that programs use."""

from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.interpreters import Interpreter, Wrapper
from opweave.core.state import state
from opweave.core.tensor import Tensor


def is_functorch_wrapped_tensor(tensor: Tensor) -> bool:
    return isinstance(tensor, Wrapper)


def is_batchedtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, Wrapper) and tensor._interpreter.key() is TransformType.Vmap


def peek_interpreter_stack() -> Interpreter | None:
    return state.interpreters[-1] if state.interpreters else None
