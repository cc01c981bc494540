"""The product of floats and a weight of int8 with a scale for each row."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.storage import Array
from opweave.core.symbolic import expect_true
from opweave.core.tensor import Tensor
from opweave.kernels.matmul import DTYPE_NAMES, int8
from opweave.operators.declare import Expose, Spec, primitive


@primitive(
    "_weight_int8pack_mm(Tensor self, Tensor mat2, Tensor scales) -> Tensor",
    expose=Expose.FUNCTION,
    out=False,
)
def weight_int8pack_mm(self: Tensor, mat2: Tensor, scales: Tensor) -> Spec:
    if (self.ndim, mat2.ndim, scales.ndim) != (2, 2, 1) or not (
        expect_true(self._shape[1] == mat2._shape[1])
        and expect_true(scales._shape[0] == mat2._shape[0])
    ):
        found = ", ".join(str(list(each._shape)) for each in (self, mat2, scales))
        raise RuntimeError(f"expected sizes [rows, in], [out, in] and [out], but got {found}")
    if self._dtype.name not in DTYPE_NAMES or scales._dtype is not self._dtype:
        raise RuntimeError(
            f"the input and the scales must have one floating dtype, "
            f"but are {self._dtype} and {scales._dtype}"
        )
    if mat2._dtype is not dtypes.int8:
        raise RuntimeError(f"the weight must be torch.int8, not {mat2._dtype}")
    return Spec((self._shape[0], mat2._shape[0]), self._dtype)


@weight_int8pack_mm.kernel
def _(out: Spec, self: Array, mat2: Array, scales: Array) -> Any:
    if out.dtype.name not in int8.DTYPE_NAMES:
        return NotImplemented
    result = out.allocate()
    if result.size:
        x, weight = (
            a if a.strides[1] == a.itemsize else np.array(a, order="C") for a in (self, mat2)
        )
        int8.int8_product(result.dtype, len(x))(result, x, weight, scales)
    return result


@weight_int8pack_mm.decomposition
def _(self: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    return self.mm((mat2.to(self._dtype) * scales.unsqueeze(1)).t())


@weight_int8pack_mm.derivative("self")
def _(grad: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    return (grad * scales).mm(mat2.to(grad._dtype))


@weight_int8pack_mm.derivative("scales")
def _(grad: Tensor, self: Tensor, mat2: Tensor) -> Tensor:
    return (grad * self.mm(mat2.to(grad._dtype).t())).sum(0)
