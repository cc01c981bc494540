"""Sharing memory with other libraries through DLPack.

NumPy makes and consumes the capsules. The floats that it lacks pass through it as unsigned
integers, with the type code in the capsule rewritten.
"""

from __future__ import annotations

import ctypes
import enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from opweave.core import devices, dtypes
from opweave.core.dispatch.public import tensor_method
from opweave.core.keys import SIGNS
from opweave.core.storage import Array
from opweave.core.tensor import Tensor, lent_array
from opweave.operators.numpy_exchange import from_numpy

_UNSIGNED = 1
_CODES = {
    dtypes.bfloat16: 4,
    dtypes.float8_e4m3fn: 10,
    dtypes.float8_e4m3fnuz: 11,
    dtypes.float8_e5m2: 12,
    dtypes.float8_e5m2fnuz: 13,
    dtypes.float8_e8m0fnu: 14,
}
# Where the type's code and its number of bits lie, in each kind of capsule.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_VERSION = (1, 0)


class DLDeviceType(enum.IntEnum):
    """DLPack's numbers for devices."""

    kDLCPU = 1
    kDLCUDA = 2


def _call_python(name: str, result: Any, capsule: Any, label: bytes) -> Any:
    prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)
    return prototype((name, ctypes.pythonapi))(capsule, label)


def _element_type(capsule: Any) -> Any:
    """The code and the bits of a capsule's elements, as writable bytes."""
    for label, offset in _TYPE_OFFSETS.items():
        if _call_python("PyCapsule_IsValid", ctypes.c_int, capsule, label):
            address = _call_python("PyCapsule_GetPointer", ctypes.c_void_p, capsule, label)
            return (ctypes.c_uint8 * 2).from_address(address + offset)
    raise RuntimeError(
        f"expected an object with __dlpack__, or a DLPack capsule that has not been used yet, "
        f"but got {type(capsule).__name__}"
    )


def _export(tensor: Tensor, **options: Any) -> Any:
    if tensor._keys & SIGNS:
        raise BufferError(
            "can't export a tensor with the conjugate or negative bit set: call resolve_conj() or "
            "resolve_neg() first"
        )
    if tensor._array is None:
        raise BufferError(f"can't export a {tensor.device} tensor, which has no data")
    if tensor.is_quantized:
        raise BufferError(f"DLPack has no {tensor._dtype}: use dequantize() or int_repr() first")
    array = lent_array(tensor)
    if (code := _CODES.get(tensor._dtype)) is None:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _element_type(capsule)[0] = code
    return capsule


def to_dlpack(tensor: Tensor) -> Any:
    """A capsule on the memory of `tensor`, for one consumer."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a Tensor, not {type(tensor).__name__}")
    # Only the newer kind of capsule can say that memory is read-only. Not all consumers take it.
    is_read_only = tensor._array is not None and not tensor._array.flags.writeable
    return _export(tensor, max_version=_VERSION if is_read_only else None)


@tensor_method
def __dlpack__(
    self: Tensor,
    *,
    stream: Any = -1,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    if self.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if stream not in (None, -1):
        raise BufferError(f"a CPU tensor has no stream, but got {stream!r}")
    return _export(self, max_version=max_version, dl_device=dl_device, copy=copy)


@tensor_method
def __dlpack_device__(self: Tensor) -> tuple[DLDeviceType, int]:
    if self.is_meta:
        raise ValueError(f"a {self.device} tensor has no DLPack device")
    return DLDeviceType.kDLCPU, 0


def _capsule_of(source: Any, options: dict[str, Any]) -> tuple[Any, bool]:
    """A capsule, and whether its producer has honoured the options."""
    if not hasattr(source, "__dlpack__"):
        return source, False
    try:
        return source.__dlpack__(max_version=_VERSION, **options), True
    except TypeError:  # a producer from before DLPack 1.0
        return source.__dlpack__(), False


def _writable(array: Array) -> Array:
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def is_producer(value: Any) -> bool:
    """Whether `value` is a capsule or offers one, and is neither a tensor nor a NumPy array."""
    offers = hasattr(type(value), "__dlpack__") or type(value).__name__ == "PyCapsule"
    return offers and not isinstance(value, Tensor | np.ndarray | np.generic)


def from_dlpack(
    ext_tensor: Any, *, device: devices.device | str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor on the memory of a DLPack capsule, or of an object with `__dlpack__`."""
    if device is not None and devices.device(device).type != "cpu":
        raise BufferError(f"DLPack data can be imported to the CPU, not to '{device}'")
    options = {
        "copy": copy,
        "dl_device": None if device is None else (DLDeviceType.kDLCPU.value, 0),
    }
    given = {name: value for name, value in options.items() if value is not None}
    capsule, is_honoured = _capsule_of(ext_tensor, given)
    element = _element_type(capsule)
    code, bits = element
    dtype = next((d for d, c in _CODES.items() if (c, 8 * d.itemsize) == (code, bits)), None)
    # NumPy takes memory for read-only if the capsule is too old to say, and PyTorch does not.
    is_old = _call_python("PyCapsule_IsValid", ctypes.c_int, capsule, b"dltensor")
    if dtype is not None:
        element[0] = _UNSIGNED
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    except (BufferError, RuntimeError):
        element[0] = code  # the capsule is still unused
        raise
    if copy and not (is_honoured and array.flags.writeable):
        array = array.copy()
    elif is_old:
        array = _writable(array)
    return from_numpy(array if dtype is None else array.view(dtype.numpy))
