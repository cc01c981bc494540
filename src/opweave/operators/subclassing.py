"""Making instances of `Tensor` subclasses, and keeping their class through operations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.core import devices, dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import without_subclass_overrides
from opweave.core.dispatch.public import add_method, tensor_method
from opweave.core.keys import MAY_REQUIRE_GRAD, META, Key
from opweave.core.state import state
from opweave.core.tensor import AnyTensor, Tensor, meta_tensor, shallow_copy


@tensor_method
def as_subclass(self: Tensor, cls: type[AnyTensor]) -> AnyTensor:
    """A view of this tensor that is an instance of `cls`."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"expected a subclass of Tensor, not {cls!r}")
    with without_subclass_overrides():
        view = aten.alias(self)
    result = shallow_copy(view, cls)
    result._base, result._autograd = view._base, view._autograd
    result._keys |= view._keys & MAY_REQUIRE_GRAD
    return result


def _make_subclass(cls: type[AnyTensor], data: Tensor, require_grad: bool = False) -> AnyTensor:
    """A leaf of class `cls` on the memory of `data`."""
    return shallow_copy(data, cls).requires_grad_(require_grad)


def _make_wrapper_subclass(
    cls: type[AnyTensor],
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    storage_offset: int | None = None,
    memory_format: devices.memory_format | None = None,
    dtype: dtypes.dtype | None = None,
    layout: devices.layout = devices.strided,
    device: devices.device | str | None = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
) -> AnyTensor:
    """An instance of `cls` with no data of its own: its `__torch_dispatch__` does all the work."""
    if not cls._class_keys & Key.Python.bit:
        raise TypeError(f"{cls.__name__} must define __torch_dispatch__")
    if layout is not devices.strided:
        raise NotImplementedError(f"opweave has only strided tensors, not {layout}")
    shape = tuple(size)
    order = geometry.format_order(memory_format or devices.contiguous_format, len(shape))
    steps = geometry.ordered_strides(shape, order) if strides is None else tuple(strides)
    wrapper = shallow_copy(meta_tensor(shape, dtype or dtypes.get_default_dtype(), steps), cls)
    wrapper._offset = storage_offset or 0
    if devices.backend_key(devices.device(device or "cpu")) != META:
        wrapper._keys = cls._class_keys | state.fresh_keys
    return wrapper.requires_grad_(requires_grad)


def __torch_function__(
    cls: type[Tensor],
    func: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Run the function, and give its results the class of the arguments."""
    if not all(issubclass(cls, each) for each in types):
        return NotImplemented
    with without_subclass_overrides():
        result = func(*args, **(kwargs or {}))
        return _converted(result, cls)


def _converted(result: Any, cls: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, cls) else result.as_subclass(cls)
    if not isinstance(result, list | tuple):
        return result
    items = [_converted(each, cls) for each in result]
    if all(new is old for new, old in zip(items, result, strict=True)):
        return result
    return getattr(type(result), "_make", type(result))(items)


add_method("_make_wrapper_subclass", staticmethod(_make_wrapper_subclass))
add_method("_make_subclass", staticmethod(_make_subclass))
add_method("__torch_function__", classmethod(__torch_function__))
