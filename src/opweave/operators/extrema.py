"""The largest and smallest elements along some dimensions, and where they are."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.kernels import reduce
from opweave.operators.declare import composite, reduction
from opweave.operators.declare.batching import along
from opweave.operators.declare.reducing import check_kind, sent_to_indices, shared_among_ties
from opweave.operators.reductions import REDUCES


def _ordered_dtype(element: dtypes.dtype) -> dtypes.dtype:
    check_kind(element, "buif", NotImplementedError)
    return element


def _index_dtype(element: dtypes.dtype) -> dtypes.dtype:
    check_kind(element, "uif")
    return dtypes.int64


def _declare_extreme(name: str, largest: bool, out: str) -> None:
    value = reduction(
        f"a{name}(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
        empty=RuntimeError,
        casts=False,
    )(_ordered_dtype)
    value.kernel(lambda x, dims, result: reduce.extreme(x, dims, largest))
    value.derivatives(self=shared_among_ties)

    index = reduction(
        f"arg{name}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
        empty=IndexError,
        casts=False,
    )(_index_dtype)
    index.kernel(lambda x, dims, result: reduce.extreme_index(x, dims, largest))
    index.derivatives()

    @composite(f"{name}(Tensor self) -> Tensor", out="unary_out", tags=REDUCES)
    def whole(self: Tensor) -> Any:
        return getattr(aten, f"a{name}").default.call((self, (), False))

    @composite(
        f"{name}.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        out=out,
        casts=False,
        tags=REDUCES,
    )
    def with_indices(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        numbers = self.to(dtypes.uint8) if self._dtype is dtypes.bool else self
        indices = getattr(aten, f"arg{name}").default.call((numbers, dim, keepdim))
        return getattr(aten, f"a{name}").default.call((self, (dim,), keepdim)), indices

    with_indices.derivatives(self=sent_to_indices)
    with_indices.batching(along("dim"))

    @composite(f"{name}.other(Tensor self, Tensor other) -> Tensor", out="out")
    def of_two(self: Tensor, other: Tensor) -> Any:
        return (aten.maximum if largest else aten.minimum)(self, other)


_declare_extreme("max", True, "dim_max(max, max_values)")
_declare_extreme("min", False, "dim_min(min, min_indices)")


@composite(
    "aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)",
    out="out(min, max)",
    casts=False,
    tags=REDUCES,
)
def aminmax(self: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    dims = () if dim is None else (dim,)
    return self.amin(dims, keepdim), self.amax(dims, keepdim)
