"""Questions about tensors, and checks that tracing understands."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.overrides import overridable
from opweave.core.symbolic import SymBool, expect_true
from opweave.core.tensor import Tensor
from opweave.operators.declare import composite

Message = Callable[[], object] | None


def is_tensor(obj: object, /) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


def _function_of(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    name = method.__name__

    def public(input: Tensor) -> Any:
        if not isinstance(input, Tensor):
            raise TypeError(f"{name}(): expected a Tensor, not {type(input).__name__}")
        return method(input)

    public.__name__ = public.__qualname__ = name
    return overridable(public)


is_floating_point = _function_of(Tensor.is_floating_point)
is_complex = _function_of(Tensor.is_complex)
is_signed = _function_of(Tensor.is_signed)
numel = _function_of(Tensor.numel)
get_device = _function_of(Tensor.get_device)
is_inference = _function_of(Tensor.is_inference)


@composite("is_nonzero(Tensor self) -> bool")
def is_nonzero(self: Tensor) -> Any:
    if self.numel() != 1:
        raise RuntimeError(f"Boolean value of Tensor with {self.numel()} values is ambiguous")
    return self.item() != 0


@composite("is_same_size(Tensor self, Tensor other) -> bool")
def is_same_size(self: Tensor, other: Tensor) -> bool:
    return self._shape == other._shape


@overridable
def _assert(condition: Any, message: object) -> None:
    """`assert`, as a call that a tracer can record."""
    if not condition:
        raise AssertionError(message)


def _check_with(error_type: type[Exception], cond: Any, message: Message = None) -> None:
    """Raise `error_type` unless `cond` holds. Tracing assumes a condition that depends on data."""
    if not isinstance(cond, bool | SymBool):
        raise TypeError(f"cond must be a bool, not {type(cond).__name__}")
    if not expect_true(cond):
        text = message() if callable(message) else message
        raise error_type("Expected cond to be True, but got False." if text is None else str(text))


def _check(cond: Any, message: Message = None) -> None:
    """Raise `RuntimeError`, with the text that `message` returns, unless `cond` holds."""
    _check_with(RuntimeError, cond, message)


_check_index = partial(_check_with, IndexError)
_check_value = partial(_check_with, ValueError)
_check_type = partial(_check_with, TypeError)
_check_not_implemented = partial(_check_with, NotImplementedError)


def _check_tensor_all_with(
    error_type: type[Exception], cond: Tensor, message: Message = None
) -> None:
    """Raise `error_type` unless every element of `cond` is true."""
    if not isinstance(cond, Tensor) or cond.dtype is not dtypes.bool:
        found = cond.dtype if isinstance(cond, Tensor) else type(cond).__name__
        raise TypeError(f"cond must be a tensor of bools, not {found}")
    _check_with(error_type, cond.all().item(), message)


_check_tensor_all = partial(_check_tensor_all_with, RuntimeError)


def _check_is_size(i: Any, message: Message = None, *, max: Any = None) -> None:
    """Check that `i` is 0 or more, and at most `max`."""
    _check(i >= 0, message)
    if max is not None:
        _check(i <= max, message)
