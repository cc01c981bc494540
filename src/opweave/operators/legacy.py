"""PyTorch's older ways to make and convert tensors: `Tensor(2, 3)`, `LongTensor`, `x.type()`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.core import devices, dtypes
from opweave.core.dispatch.arguments import UNFIT, as_int
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable, without_subclass_overrides
from opweave.core.dispatch.public import add_method, tensor_method
from opweave.core.geometry import Size
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import AnyTensor, Tensor
from opweave.core.typed_storage import LEGACY_NAMES, TypedStorage
from opweave.operators.creation import Device, as_tensor, checked_dtype, tensor


def _construct(args: Sequence[Any], dtype: dtypes.dtype, device: Device) -> Tensor:
    """A tensor from sizes, data, a storage or another tensor."""
    first = args[0] if len(args) == 1 else None
    if isinstance(first, Tensor):
        if first._dtype is not dtype:
            raise TypeError(f"expected a tensor of {dtype}, not of {first._dtype}")
        return aten.alias(first)
    if isinstance(first, TypedStorage | UntypedStorage):
        if isinstance(first, TypedStorage) and first.dtype is not dtype:
            raise RuntimeError(f"expected a storage of {dtype}, not of {first.dtype}")
        return aten.empty((0,), dtype=dtype, device=first.device).set_(first.untyped())
    if isinstance(first, Size):
        return aten.empty(first, dtype=dtype, device=device)
    if isinstance(first, np.ndarray):
        return as_tensor(first, dtype, device)
    if isinstance(first, Sequence):
        return tensor(first, dtype=dtype, device=device)
    if any(as_int(each) is UNFIT for each in args):
        found = ", ".join(type(each).__name__ for each in args)
        raise TypeError(f"expected sizes, a sequence, a storage or a tensor, not ({found})")
    return aten.empty(args or (0,), dtype=dtype, device=device)


def __new__(cls: type[AnyTensor], *args: Any, device: Device = None) -> AnyTensor:
    shares = len(args) == 1 and isinstance(args[0], Tensor)
    dtype = args[0]._dtype if shares else dtypes.get_default_dtype()
    with without_subclass_overrides():
        made: Any = _construct(args, dtype, device or devices.CPU)
        if cls is Tensor:
            return made
        return made.as_subclass(cls) if shares else cls._make_subclass(cls, made)


add_method("__new__", staticmethod(__new__))


@tensor_method
@overridable
def new(self: Tensor, *args: Any, device: Device = None) -> Tensor:
    """What `Tensor(*args)` makes, but with this tensor's dtype and device."""
    return _construct(args, self._dtype, device or self.device)


@tensor_method
@overridable
def new_tensor(
    self: Tensor,
    data: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """A copy of `data`, by default with this tensor's dtype and device."""
    dtype, device = dtype or self._dtype, device or self.device
    return tensor(data, dtype=dtype, device=device, requires_grad=requires_grad)


class TensorType(type):
    """The type of `FloatTensor` and its siblings, which stand for a dtype's CPU tensors."""

    dtype: dtypes.dtype
    layout = devices.strided
    is_cuda = is_sparse = False

    def __call__(cls, *args: Any, device: Device = None) -> Tensor:
        if device is not None and devices.device(device).type != "cpu":
            raise RuntimeError(f"a {cls.__name__} is on the CPU, not on '{device}'")
        return _construct(args, cls.dtype, devices.CPU)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance._dtype is cls.dtype and instance.is_cpu

    def __repr__(cls) -> str:
        return f"<class 'torch.{cls.__name__}'>"


TENSOR_TYPES = {
    f"{word}Tensor": TensorType(f"{word}Tensor", (), {"dtype": dtype, "__module__": "opweave"})
    for dtype, word in LEGACY_NAMES.items()
    if not dtype.is_complex
}


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of this tensor's type, or the tensor converted to a dtype, a type or its name."""
    if dtype is None:
        word = LEGACY_NAMES.get(self._dtype) or self._dtype.name.capitalize().replace("Ui", "UI")
        return f"torch.{'' if self.is_cpu else f'{self.device.type}.'}{word}Tensor"
    if dtype is Tensor or dtype == "torch.Tensor":
        return self.to(devices.CPU, dtypes.get_default_dtype())
    if isinstance(dtype, str):
        named = {f"torch.{word}Tensor": each for each, word in LEGACY_NAMES.items()}
        if dtype not in named:
            raise ValueError(f"invalid type {dtype!r}: expected one of {', '.join(named)}")
        return self.to(devices.CPU, named[dtype])
    if isinstance(dtype, TensorType):
        return self.to(devices.CPU, dtype.dtype)
    return self.to(checked_dtype(dtype))


_type.__name__ = "type"
tensor_method(overridable(_type))


def set_default_tensor_type(t: TensorType | str) -> None:
    """`set_default_dtype`, given a type such as `DoubleTensor` or its name."""
    found = TENSOR_TYPES.get(t.removeprefix("torch.")) if isinstance(t, str) else t
    if not isinstance(found, TensorType):
        raise TypeError(f"expected a CPU tensor type such as torch.FloatTensor, not {t!r}")
    dtypes.set_default_dtype(found.dtype)


def typename(obj: Any) -> str:
    """What `type()` calls a tensor, or else the full name of a function, a class or its class."""
    if isinstance(obj, Tensor):
        return _type(obj)
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    module = getattr(named, "__module__", None)
    return named.__qualname__ if module in (None, "builtins") else f"{module}.{named.__qualname__}"


@tensor_method
def storage(self: Tensor) -> TypedStorage:
    """This tensor's storage, as a row of its dtype."""
    return TypedStorage(wrap_storage=self.untyped_storage(), dtype=self._dtype)


add_method("_typed_storage", storage)
