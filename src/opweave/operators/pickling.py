"""Pickling and copying tensors.

The `_rebuild` functions have the names and parameters that PyTorch's files refer to. Their
arguments come from files, so nothing about them is taken on trust.
"""

from __future__ import annotations

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.overrides import without_overrides
from opweave.core.dispatch.public import tensor_method
from opweave.core.keys import SIGNS, Key
from opweave.core.quantization import Quantizer, integer_dtype, qscheme, quantized, quantizer_of
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor, meta_tensor, on_storage, shallow_copy, with_signs
from opweave.core.typed_storage import STORAGE_NAMES, TypedStorage, is_storage
from opweave.operators.strided import check_inside, check_placement

Storage = TypedStorage | UntypedStorage
Sizes = Sequence[int]
# How files mark a view with flipped signs, and the kinds of dtype that can have each mark.
_SIGN_FLAGS = {"conj": (Key.Conjugate, "c"), "neg": (Key.Negative, "fc")}
_saved_forms: weakref.WeakValueDictionary[int, TypedStorage] = weakref.WeakValueDictionary()


def _checked_window(dtype: Any, size: Sizes, stride: Sizes, offset: int) -> tuple[Any, Any]:
    if not isinstance(dtype, dtypes.dtype):
        raise TypeError(f"expected a dtype, not {type(dtype).__name__}")
    are_lists = isinstance(size, tuple | list) and isinstance(stride, tuple | list)
    if not are_lists or any(type(each) is not int for each in (*size, *stride, offset)):
        raise TypeError("a tensor's sizes, strides and offset must be integers")
    shape, strides = tuple(size), tuple(stride)
    check_placement(shape, strides, offset)
    return shape, None if strides == geometry.contiguous_strides(shape) else strides


def _rebuild_tensor_v3(
    storage: Storage,
    storage_offset: int,
    size: Sizes,
    stride: Sizes,
    requires_grad: bool,
    backward_hooks: Any,
    dtype: dtypes.dtype,
    metadata: Mapping[str, bool] | None = None,
) -> Tensor:
    if not is_storage(storage):
        raise TypeError(f"expected a storage, not {type(storage).__name__}")
    shape, strides = _checked_window(dtype, size, stride, storage_offset)
    check_inside(storage.untyped(), dtype, (shape, tuple(stride), storage_offset))
    tensor = on_storage(storage.untyped(), dtype, shape, strides, storage_offset)
    for flag, (key, kinds) in _SIGN_FLAGS.items():
        if metadata and metadata.get(flag):
            if dtype.kind not in kinds:
                raise RuntimeError(f"a tensor of {dtype} can't be marked {flag!r}")
            with_signs(tensor, key.bit)
    return tensor.requires_grad_(requires_grad)


def _rebuild_tensor_v2(
    storage: Storage,
    storage_offset: int,
    size: Sizes,
    stride: Sizes,
    requires_grad: bool = False,
    backward_hooks: Any = None,
    metadata: Mapping[str, bool] | None = None,
) -> Tensor:
    dtype = storage.dtype if isinstance(storage, TypedStorage) else dtypes.uint8
    return _rebuild_tensor_v3(
        storage, storage_offset, size, stride, requires_grad, backward_hooks, dtype, metadata
    )


def _channel_values(values: Any, kinds: str, count: int) -> Any:
    # Not copied, since the old format fills its storages last.
    array = values._array if isinstance(values, Tensor) else np.array(values)
    if array is not None and (array.shape != (count,) or array.dtype.kind not in kinds):
        raise ValueError(f"expected {count} floating point scales and as many integer zero points")
    return array


def _checked_quantizer(parameters: Sequence[Any], shape: Sizes) -> Quantizer:
    match parameters:
        case (qscheme.per_tensor_affine, float(scale), int(zero_point)) if abs(zero_point) <= 2**31:
            return Quantizer(scale, zero_point)
        case (qscheme.per_channel_affine, scales, zeros, int(axis)) if 0 <= axis < len(shape):
            count = shape[axis]
            arrays = _channel_values(scales, "f", count), _channel_values(zeros, "iu", count)
            return Quantizer(*arrays, axis)
        case (qscheme.per_channel_affine_float_qparams, *_):
            raise NotImplementedError("opweave lacks quantized tensors with real zero points")
    raise ValueError("a quantized tensor's scale, zero point or axis is malformed")


def _rebuild_qtensor(
    storage: TypedStorage,
    storage_offset: int,
    size: Sizes,
    stride: Sizes,
    quantizer_params: Sequence[Any],
    requires_grad: bool,
    backward_hooks: Any,
) -> Tensor:
    if not isinstance(storage, TypedStorage) or storage.dtype.kind != "q":
        raise TypeError("a quantized tensor needs a storage of a quantized dtype")
    window, dtype = (storage_offset, size, stride), storage.dtype
    integers = _rebuild_tensor_v3(storage, *window, requires_grad, None, integer_dtype(dtype))
    quantizer = _checked_quantizer(quantizer_params, size)
    if integers._array is None or quantizer.scale is None or quantizer.zero_point is None:
        return meta_tensor(integers._shape, dtype, integers._strides)
    return quantized(integers, dtype, quantizer)


def _rebuild_meta_tensor_no_storage(
    dtype: dtypes.dtype, size: Sizes, stride: Sizes, requires_grad: bool
) -> Tensor:
    shape, strides = _checked_window(dtype, size, stride, 0)
    return meta_tensor(shape, dtype, strides).requires_grad_(requires_grad)


def _rebuild_wrapper_subclass(
    cls: type[Tensor],
    dtype: dtypes.dtype,
    size: Sizes,
    stride: Sizes,
    storage_offset: int,
    layout: Any,
    device: Any,
    requires_grad: bool,
) -> Tensor:
    _checked_window(dtype, size, stride, storage_offset)
    return Tensor._make_wrapper_subclass(
        cls, size, stride, storage_offset, None, dtype, layout, device, False, requires_grad
    )


def _rebuild_from_type_v2(
    func: Callable[..., Tensor], new_type: type[Tensor], args: Sequence[Any], state: Any
) -> Tensor:
    tensor = func(*args)
    is_class = isinstance(new_type, type) and issubclass(new_type, Tensor)
    if not (is_class and isinstance(tensor, Tensor)):
        raise TypeError(f"can't make a {new_type!r} of a {type(tensor).__name__}")
    if type(tensor) is not new_type:
        tensor = shallow_copy(tensor, new_type).requires_grad_(tensor.requires_grad)
    tensor.__setstate__(state)
    return tensor


def _own_slots(cls: type) -> set[str]:
    """The names of the slots that subclasses of `Tensor` add."""
    added = (vars(base) for base in cls.__mro__ if base not in Tensor.__mro__)
    slot = type(Tensor._array)
    return {name for members in added for name, member in members.items() if type(member) is slot}


@tensor_method
def __getstate__(self: Tensor) -> Any:
    """The attributes that users and subclasses added."""
    slots = {name: getattr(self, name) for name in _own_slots(type(self)) if hasattr(self, name)}
    attributes = {name: value for name, value in vars(self).items() if name != "_quantizer"}
    return (attributes or None, slots) if slots else attributes or None


def is_old_state(state: Any) -> bool:
    """Whether it is a whole tensor's, as PyTorch pickled one before 1.0."""
    return type(state) is tuple and 3 <= len(state) <= 5


def _set_old_state(tensor: Tensor, state: tuple[Any, ...]) -> None:
    if len(state) == 3:
        tensor.requires_grad_(state[0])
    elif len(state) == 4:
        tensor.data = _rebuild_tensor_v2(*state)
    else:
        tensor.data = state[0]
        tensor.requires_grad_(state[3])


@tensor_method
def __setstate__(tensor: Tensor, state: Any) -> None:
    """Restore what `__getstate__` gave. The tensor's internal fields can't be reached this way."""
    if is_old_state(state):
        _set_old_state(tensor, state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if not (isinstance(attributes, dict | None) and isinstance(slots, dict)):
        raise TypeError(f"a tensor's attributes come in a dict, not in a {type(state).__name__}")
    vars(tensor).update({k: v for k, v in (attributes or {}).items() if k != "_quantizer"})
    for name in _own_slots(type(tensor)) & slots.keys():
        setattr(tensor, name, slots[name])


def _has_storage(tensor: Tensor) -> bool:
    """False for subclasses that only wrap other tensors."""
    if tensor._keys & SIGNS and not tensor._keys & Key.Fake.bit:
        return True
    return tensor._array is not None or tensor.device.type == "meta"


def _saved_quantizer(tensor: Tensor) -> tuple[Any, ...]:
    quantizer = quantizer_of(tensor)
    if quantizer.axis is None:
        return quantizer.scheme, quantizer.scale, quantizer.zero_point
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return quantizer.scheme, scales, zero_points, quantizer.axis


def saved_form(storage: UntypedStorage, dtype: dtypes.dtype) -> TypedStorage:
    """The one typed storage that stands for `storage` while a pickler holds it.

    A pickle then shares it between views. It keeps the first dtype asked for, since PyTorch's
    loader does, and the tensors of other dtypes must name their own.
    """
    is_usable = dtype in STORAGE_NAMES and storage.nbytes() % dtype.itemsize == 0
    typed = TypedStorage(wrap_storage=storage, dtype=dtype if is_usable else dtypes.uint8)
    return _saved_forms.setdefault(id(storage), typed)


def _plain_recipe(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    dtype, layout = tensor._dtype, (tensor._shape, tensor.stride(), tensor.requires_grad)
    if not tensor._class_keys & Key.Python.bit and not _has_storage(tensor):
        raise TypeError(f"can't pickle a {type(tensor).__name__}, which has no data of its own")
    if not _has_storage(tensor):
        window: tuple[Any, ...] = (
            tensor._shape,
            tensor.stride(),
            tensor._offset,
            tensor.layout,
            tensor.device,
        )
        return _rebuild_wrapper_subclass, (type(tensor), dtype, *window, tensor.requires_grad)
    if tensor.is_meta:
        return _rebuild_meta_tensor_no_storage, (dtype, *layout)
    storage = saved_form(tensor.untyped_storage(), dtype)
    if tensor.is_quantized:
        storage = storage if storage.dtype is dtype else tensor.storage()
        window = (tensor._offset, tensor._shape, tensor.stride(), _saved_quantizer(tensor))
        return _rebuild_qtensor, (storage, *window, False, OrderedDict())
    rest: tuple[Any, ...] = (tensor._offset, *layout, OrderedDict())
    marks = {flag: True for flag, (key, _) in _SIGN_FLAGS.items() if tensor._keys & key.bit}
    metadata = (marks,) if marks else ()
    if storage.dtype is dtype:
        return _rebuild_tensor_v2, (storage, *rest, *metadata)
    return _rebuild_tensor_v3, (storage, *rest, dtype, *metadata)


@tensor_method
def __reduce_ex__(self: Tensor, protocol: int) -> Any:
    if type(self).__reduce__ is not object.__reduce__:
        return self.__reduce__()
    rebuild, args = _plain_recipe(self)
    state = self.__getstate__()
    if type(self) is Tensor and not state:
        return rebuild, args
    return _rebuild_from_type_v2, (rebuild, type(self), args, state)


@tensor_method
def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError(
            "Only Tensors created explicitly by the user (graph leaves) support the deepcopy "
            "protocol: detach() this one first"
        )
    with without_overrides():
        if _has_storage(self) and not self.is_quantized:
            storage = copy.deepcopy(self.untyped_storage(), memo)
            plain = on_storage(storage, self._dtype, self._shape, self._strides, self._offset)
            with_signs(plain, self._keys & SIGNS)
            twin = plain if type(self) is Tensor else shallow_copy(plain, type(self))
        else:
            twin = self.detach().clone()
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        if self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
    if (state := self.__getstate__()) is not None:
        twin.__setstate__(copy.deepcopy(state, memo))
    return twin
