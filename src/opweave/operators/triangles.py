"""Triangles and diagonals of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.declare import Spec, primitive


def _declare_triangle(name: str, *, lower: bool) -> None:
    def inside(rows: Any, columns: Any, diagonal: int) -> Any:
        return columns <= rows + diagonal if lower else columns >= rows + diagonal

    @primitive(f"{name}(Tensor self, SymInt diagonal=0) -> Tensor", inplace=True)
    def triangle(self: Tensor, diagonal: int) -> Spec:
        if self.ndim < 2:
            raise RuntimeError(f"expected a tensor with at least 2 dimensions, not {self.ndim}")
        return Spec(self._shape, self._dtype)

    @triangle.kernel
    def _(out: Spec, self: Array, diagonal: int) -> Array:
        if not self.size:
            return out.allocate()
        height, width = self.shape[-2:]
        diagonal = min(max(diagonal, -height), width)
        kept = inside(np.arange(height)[:, None], np.arange(width), diagonal)
        return np.where(kept, self, np.zeros((), self.dtype))

    @triangle.decomposition
    def _(self: Tensor, diagonal: int) -> Any:
        rows, columns = (aten.arange(size, device=self.device) for size in self._shape[-2:])
        return aten.where(inside(rows.unsqueeze(1), columns, diagonal), self, self.new_zeros(()))

    triangle.derivatives(self=lambda grad, diagonal: getattr(aten, name)(grad, diagonal))


_declare_triangle("tril", lower=True)
_declare_triangle("triu", lower=False)
