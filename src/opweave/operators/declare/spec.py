"""What a shape rule says about a result, and the tensors made to match it."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.core import devices, geometry
from opweave.core.dtypes import dtype
from opweave.core.geometry import Shape, Strides
from opweave.core.state import state
from opweave.core.storage import Array, allocate
from opweave.core.tensor import Tensor, adopt, meta_tensor
from opweave.kernels.elementwise import copy

# A size that depends on the data, such as the count of `nonzero`.
UNKNOWN: Any = None

# PyTorch overflows and divides by zero in silence. NumPy keeps that choice in a context
# variable, and entering a copy of a prepared context is far cheaper than `np.errstate`.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
quiet_context = _quiet.copy


class Spec:
    """The shape, dtype and dense layout of a result."""

    __slots__ = ("shape", "dtype", "strides")

    def __init__(self, shape: Sequence[int], dtype: dtype, strides: Strides | None = None) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.strides = strides

    @classmethod
    def like(
        cls,
        tensor: Tensor,
        dtype: dtype | None = None,
        memory_format: devices.memory_format | None = None,
    ) -> Spec:
        """The shape of `tensor`, with its dimensions in the same order in memory by default."""
        shape, order = tensor._shape, None
        if memory_format is not None and memory_format is not devices.preserve_format:
            order = geometry.format_order(memory_format, len(shape))
        elif tensor._strides is not None:
            order = tuple(geometry.memory_order(len(shape), (shape, tensor._strides)))
        strides = None if order is None else geometry.ordered_strides(shape, order)
        return cls(shape, dtype or tensor._dtype, strides)

    def allocate(self) -> Array:
        """An array for a kernel to fill."""
        shape, strides = self.shape, self.strides
        if strides is None:
            return allocate(shape, self.dtype.numpy)
        order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
        dense = allocate(tuple([shape[dim] for dim in order]), self.dtype.numpy)
        return dense.transpose([order.index(dim) for dim in range(len(shape))])

    def _has_layout(self, array: Array) -> bool:
        if self.strides is None:
            return array.flags.c_contiguous
        width = self.dtype.itemsize
        steps = zip(self.shape, self.strides, array.strides, strict=True)
        return all(size <= 1 or stride * width == step for size, stride, step in steps)

    def realize(self, result: Any) -> Any:
        """The tensor of a kernel's result, converted if it is not as specified."""
        if type(result) is not np.ndarray or result.shape != self.shape:
            result = np.asarray(result)
            if UNKNOWN in self.shape:
                self.shape = result.shape
            result = result.reshape(self.shape)
        if result.dtype != self.dtype.numpy or not self._has_layout(result):
            result, source = self.allocate(), result
            quiet_context().run(copy, result, source)
        return adopt(result, self.shape, self.dtype, self.strides)

    def abstract(self) -> Any:
        """The result on the meta device."""
        if any(size is UNKNOWN for size in self.shape):
            if not state.fake_modes:
                raise NotImplementedError(
                    "the result's shape depends on data, and meta tensors have none"
                )
            symbol = state.fake_modes[-1].unknown_size
            self.shape = tuple([symbol() if size is UNKNOWN else size for size in self.shape])
        return meta_tensor(self.shape, self.dtype, self.strides)


class NumberSpec(Spec):
    """A result that is a Python number, taken from the data."""

    __slots__ = ()

    def __init__(self, dtype: dtype) -> None:
        super().__init__((), dtype)

    def realize(self, result: Any) -> Any:
        return result

    def abstract(self) -> Any:
        if state.fake_modes:
            return state.fake_modes[-1].unknown_number(self.dtype)
        raise RuntimeError("the result is a value from the data, and meta tensors have none")
