"""Sharing memory with NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import tensor_method
from opweave.core.state import is_grad_enabled
from opweave.core.storage import BYTE, Array, UntypedStorage
from opweave.core.tensor import Tensor, on_storage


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
    storage = UntypedStorage._over(memory.view(BYTE), memory.nbytes, resizable=False)
    return on_storage(storage, dtype, array.shape, strides, 0)


@tensor_method
@overridable
def numpy(self: Tensor, *, force: bool = False) -> Array:
    """An array on this tensor's memory."""
    if self.requires_grad and is_grad_enabled() and not force:
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
        )
    if self._array is None:
        raise TypeError(
            f"can't convert a {self.device} {type(self).__name__} without data to NumPy"
        )
    return self._array.view()


@tensor_method
@overridable
def tolist(self: Tensor) -> Any:
    if self._array is not None:
        return self._array.tolist()
    return [row.tolist() for row in self] if self._shape else self.item()
