"""Triangles and diagonals of matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.symbolic import sym_max, sym_min
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.factories import OPTIONS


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


def _count_up_to(row: int, col: int, offset: int) -> int:
    """How many elements of a matrix lie on or below a diagonal."""

    def corner(side: int) -> int:
        side = sym_max(side, 0)
        return side * (side + 1) // 2

    # A triangle from the bottom left corner, less what sticks out at the top and the right.
    side = row + offset
    return corner(side) - corner(side - row) - corner(side - col) + corner(side - row - col)


def _declare_indices(name: str, *, lower: bool) -> None:
    @composite(
        f"{name}(int row, int col, int offset=0, *, {OPTIONS.replace('=None', '=long', 1)})"
        " -> Tensor"
    )
    def indices(row: int, col: int, offset: int, dtype: Any, *options: Any) -> Any:
        geometry.check_shape((row, col))
        if dtype not in (None, dtypes.int32, dtypes.int64):
            raise NotImplementedError(f"indices are int32 or int64, not {dtype}")
        offset = sym_min(sym_max(offset, -row), col)
        total = _count_up_to(row, col, offset) if lower else _count_up_to(col, row, -offset)
        rows = aten.arange.default.call((row, dtypes.int64, *options))
        counts = (rows + offset + 1 if lower else col - offset - rows).clamp(0, col)
        # Within a row, columns count up from 0, or up to the last.
        shifts = counts.cumsum(0) - (counts if lower else col)
        owners = aten.repeat_interleave.Tensor(counts, output_size=total)
        columns = aten.arange(total, device=rows.device) - shifts.index_select(0, owners)
        return aten.stack([owners, columns]).to(dtype or dtypes.int64)


_declare_indices("tril_indices", lower=True)
_declare_indices("triu_indices", lower=False)


@composite("diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor")
def diag_embed(self: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    side, shape = self.size(-1) + abs(offset), list(self._shape[:-1])
    for dim in sorted(geometry.wrap_dims((dim1, dim2), self.ndim + 1)):
        shape.insert(dim, side)
    return self.new_zeros(shape).diagonal_scatter(self, offset, dim1, dim2)


@composite("diag(Tensor self, int diagonal=0) -> Tensor")
def diag(self: Tensor, diagonal: int) -> Tensor:
    if self.ndim not in (1, 2):
        raise RuntimeError(f"expected a vector or a matrix, not {self.ndim} dimensions")
    return self.diag_embed(diagonal) if self.ndim == 1 else self.diagonal(diagonal).clone()


@composite("diagflat(Tensor self, int offset=0) -> Tensor")
def diagflat(self: Tensor, offset: int) -> Tensor:
    return self.flatten().diag_embed(offset)


@composite("trace(Tensor self) -> Tensor")
def trace(self: Tensor) -> Tensor:
    if self.ndim != 2:
        raise RuntimeError(f"expected a matrix, not {self.ndim} dimensions")
    return self.diagonal().sum()


@composite(
    "fill_diagonal_(Tensor(a!) self, Scalar fill_value, bool wrap=False) -> Tensor(a!)",
    expose=Expose.METHOD,
    out=False,
)
def fill_diagonal_(self: Tensor, fill_value: Any, wrap: bool) -> Tensor:
    shape = self._shape
    if len(shape) < 2 or (len(shape) > 2 and any(size != shape[0] for size in shape)):
        raise RuntimeError(f"expected a matrix, or dimensions of equal size, not {list(shape)}")
    # A tall matrix wraps by skipping a row after each square.
    for block in self.split(shape[1] + 1) if wrap and shape[0] > shape[1] else [self]:
        while block.ndim > 1:
            block = block.diagonal()
        block.fill_(fill_value)
    return self
