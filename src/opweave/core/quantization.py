"""What a quantized tensor carries besides its integers."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from opweave.core import dtypes
from opweave.core.keys import Key
from opweave.core.tensor import Tensor, on_storage


class qscheme(enum.Enum):
    """How integers stand for real numbers. Tensors have one of the first two."""

    per_tensor_affine = 0
    per_channel_affine = 1
    per_tensor_symmetric = 2
    per_channel_symmetric = 3
    per_channel_affine_float_qparams = 4

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.name


globals().update(qscheme.__members__)  # where pickles look for them


class Quantizer(NamedTuple):
    """An integer stands for `(integer - zero_point) * scale`.

    The two are numbers, or else arrays with a value for each position along `axis`.
    """

    scale: Any
    zero_point: Any
    axis: int | None = None

    @property
    def scheme(self) -> qscheme:
        return qscheme.per_tensor_affine if self.axis is None else qscheme.per_channel_affine


def quantizer_of(tensor: Tensor) -> Quantizer:
    found: Quantizer | None = vars(tensor).get("_quantizer")
    if found is None or not tensor.is_quantized:
        raise NotImplementedError(f"this {tensor._dtype} tensor has no scale or zero point")
    return found


def quantized(integers: Tensor, dtype: dtypes.dtype, quantizer: Quantizer) -> Tensor:
    """Turn a tensor of integers, to which nothing else refers, into a quantized one."""
    integers._dtype = dtype
    integers._keys = integers._keys & ~Key.CPU.bit | Key.QuantizedCPU.bit
    vars(integers)["_quantizer"] = quantizer
    return integers


def integer_dtype(dtype: dtypes.dtype) -> dtypes.dtype:
    return dtypes.from_numpy(dtype.numpy)


def integers_of(tensor: Tensor) -> Tensor:
    """A plain tensor on the memory of a quantized one."""
    window = (tensor._shape, tensor._strides, tensor._offset)
    return on_storage(tensor.untyped_storage(), integer_dtype(tensor._dtype), *window)
