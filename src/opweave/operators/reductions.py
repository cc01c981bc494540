"""Operators that combine the elements along some dimensions."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes, geometry
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.declare import Spec, composite, primitive


def reduced_dims(dim: Shape | None, ndim: int) -> Shape:
    return geometry.wrap_dims(dim, ndim)[:ndim] if dim else tuple(range(ndim))


@primitive(
    "sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None)"
    " -> Tensor",
    out="IntList_out",
)
def sum_(self: Tensor, dim: Shape | None, keepdim: bool, dtype: dtypes.dtype | None) -> Spec:
    dims = reduced_dims(dim, self.ndim)
    shape = [1 if i in dims else n for i, n in enumerate(self._shape) if keepdim or i not in dims]
    return Spec(shape, dtype or (self._dtype if self._dtype.kind in "fc" else dtypes.int64))


@sum_.kernel
def _(out: Spec, self: Array, dim: Shape | None, keepdim: bool, dtype: Any) -> Any:
    return self.sum(reduced_dims(dim, self.ndim), dtypes.accumulator(out.dtype).numpy)


@sum_.derivative("self")
def _(grad: Tensor, self_shape: Shape, dim: Shape | None) -> Tensor:
    dims = reduced_dims(dim, len(self_shape))
    return grad.reshape([1 if i in dims else n for i, n in enumerate(self_shape)]).expand(
        self_shape
    )


@composite("sum(Tensor self, *, ScalarType? dtype=None) -> Tensor")
def sum_all(self: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    return self.sum(None, dtype=dtype)
