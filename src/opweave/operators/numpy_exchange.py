"""Sharing memory with NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.dispatch.signs import resolved
from opweave.core.dispatch.stranded import refuse_stranded
from opweave.core.keys import SIGNS, Key
from opweave.core.state import is_grad_enabled
from opweave.core.storage import BYTE, Array, UntypedStorage
from opweave.core.tensor import Tensor, lent_array, on_storage
from opweave.core.watch import FOREIGN


def from_numpy(ndarray: Array) -> Tensor:
    """A tensor on the memory of an array."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(ndarray).__name__})")
    if not ndarray.dtype.isnative:
        raise ValueError("the array is not in this machine's byte order: tensor() converts it")
    array, dtype = np.asarray(ndarray), dtypes.from_numpy(ndarray.dtype)
    strides = None
    if array.flags.c_contiguous:
        memory = array.reshape(-1)
    else:
        steps = [
            0 if size == 1 else step for size, step in zip(array.shape, array.strides, strict=True)
        ]
        if any(step < 0 or step % dtype.itemsize for step in steps):
            raise ValueError(
                f"a tensor's strides are whole elements and not negative, but the array's are "
                f"{array.strides} bytes: pass array.copy()"
            )
        strides = tuple(abs(step) // dtype.itemsize for step in array.strides)
        length = geometry.span(array.shape, strides)
        plain = array.view(f"V{dtype.itemsize}")
        memory = np.lib.stride_tricks.as_strided(plain, (length,), (dtype.itemsize,))
    storage = UntypedStorage._over(memory.view(BYTE), memory.nbytes, resizable=False, watch=FOREIGN)
    return on_storage(storage, dtype, array.shape, strides, 0)


@tensor_method
@overridable
def numpy(self: Tensor, *, force: bool = False) -> Array:
    """An array on this tensor's memory."""
    if self.requires_grad and is_grad_enabled() and not force:
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    if self._keys & SIGNS:
        if force:
            return resolved(self.detach()).numpy()
        name, method = ("conjugate", "conj") if self.is_conj() else ("negative", "neg")
        raise RuntimeError(
            f"Can't call numpy() on Tensor that has {name} bit set. Use "
            f"tensor.resolve_{method}().numpy() instead."
        )
    if self._keys & Key.Stranded.bit:
        refuse_stranded()
    if self._array is None:
        raise TypeError(
            f"can't convert a {self.device} {type(self).__name__} without data to NumPy"
        )
    if self.is_quantized:
        raise TypeError(f"NumPy has no {self._dtype}: use dequantize() or int_repr() first")
    return lent_array(self)


@tensor_method
@overridable
def tolist(self: Tensor) -> Any:
    if self._keys & SIGNS:
        return resolved(self).tolist()
    if self._array is not None and not self.is_quantized:
        return self._array.tolist()
    return [row.tolist() for row in self] if self._shape else self.item()


@tensor_method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    return np.asarray(self.numpy(), dtype, copy=copy)


@tensor_method
def __array_wrap__(
    self: Tensor, array: Array, context: Any = None, return_scalar: bool = False
) -> Tensor:
    """Makes a tensor of what a NumPy function computed from this one."""
    # Masks come back as bytes, as they do in PyTorch.
    return from_numpy(array.astype(np.uint8) if array.dtype == bool else np.asarray(array))


def frombuffer(
    buffer: Any,
    *,
    dtype: dtypes.dtype,
    count: int = -1,
    offset: int = 0,
    requires_grad: bool = False,
) -> Tensor:
    """A row of `count` elements, by default all, on the memory of a buffer from byte `offset`."""
    if not isinstance(dtype, dtypes.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    try:
        data = np.frombuffer(buffer, BYTE)
    except (TypeError, BufferError) as error:
        raise ValueError(f"can't use this {type(buffer).__name__} as a buffer: {error}") from None
    nbytes = data.size - offset if count < 0 else count * dtype.itemsize
    if not 0 <= offset < offset + nbytes <= data.size or nbytes % dtype.itemsize:
        raise ValueError(
            f"can't take {'whole' if count < 0 else count} elements of {dtype} from offset "
            f"{offset} of a buffer of {data.size} bytes"
        )
    return from_numpy(data[offset : offset + nbytes].view(dtype.numpy)).requires_grad_(
        requires_grad
    )
