"""Cutting a tensor into views along one dimension."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Window, composite, view
from opweave.operators.declare.batching import along
from opweave.operators.views import replaced

_MAX_SECTIONS = 1 << 24
_SELF = "Tensor(a -> *) self"


def _length(self: Tensor, dim: int) -> int:
    if not self._shape:
        raise RuntimeError("expected a tensor with at least 1 dimension")
    return self._shape[wrap_dim(dim, len(self._shape))]


def _checked_count(count: int) -> int:
    if count > _MAX_SECTIONS:
        raise RuntimeError(f"a tensor is cut into at most {_MAX_SECTIONS} pieces, not {count}")
    return count


def sliced(self: Tensor, dim: int, start: int | None, end: int | None) -> Any:
    return aten.slice.Tensor.call((self, dim, start, end, 1))


@composite("narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)")
def narrow(self: Tensor, dim: int, start: int, length: int) -> Any:
    size = _length(self, dim)
    if not -size <= start <= size:
        raise IndexError(f"start {start} is out of range for dimension {dim} with size {size}")
    start = start + size if start < 0 else start
    if length < 0 or start + length > size:
        raise RuntimeError(f"length {length} from start {start} does not fit in size {size}")
    return sliced(self, dim, start, start + length)


@composite("narrow.Tensor(Tensor(a) self, int dim, Tensor start, SymInt length) -> Tensor(a)")
def narrow_from_tensor(self: Tensor, dim: int, start: Tensor, length: int) -> Any:
    if start.ndim or start._dtype.kind not in "iu":
        raise RuntimeError(
            f"start must be an integer without dimensions, not {start._dtype} {list(start._shape)}"
        )
    return narrow.body(self, dim, start.item(), length)


@view(f"split_with_sizes({_SELF}, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]")
def split_with_sizes(self: Tensor, split_sizes: Shape, dim: int) -> list[Window]:
    total = _length(self, dim)
    if sum(split_sizes) != total or any(known(size < 0) for size in split_sizes):
        raise RuntimeError(
            f"split sizes {list(split_sizes)} must be 0 or more and sum to {total}, the size of "
            f"dimension {dim}"
        )
    shape, strides, offset = self._shape, self.stride(), self._offset
    dim = wrap_dim(dim, len(shape))
    kept = self._strides if dim == 0 else strides
    windows: list[Window] = []
    for size in split_sizes:
        windows.append((self._dtype, replaced(shape, dim, size), kept, offset))
        offset = offset + size * strides[dim]
    return windows


@split_with_sizes.decomposition
def _(self: Tensor, split_sizes: Shape, dim: int) -> list[Tensor]:
    return [sliced(self, dim, *ends) for ends in pairwise(accumulate(split_sizes, initial=0))]


split_with_sizes.derivatives(self=lambda grads, dim: aten.cat(grads, dim))
split_with_sizes.batching(along("dim"))


def _pieces(self: Tensor, sizes: Sequence[int], dim: int) -> Any:
    return aten.split_with_sizes.default.call((self, tuple(sizes), dim))


composite(
    f"split.sizes({_SELF}, SymInt[] split_size, int dim=0) -> Tensor(a)[]", expose=Expose.METHOD
)(_pieces)


@composite(
    f"split.Tensor({_SELF}, SymInt split_size, int dim=0) -> Tensor(a)[]", expose=Expose.METHOD
)
def split_evenly(self: Tensor, split_size: int, dim: int) -> Any:
    total = _length(self, dim)
    if split_size < 0 or (split_size == 0 and total != 0):
        raise RuntimeError(f"can't split size {total} into pieces of size {split_size}")
    # The number of results is no size, so it can't stay symbolic.
    full = 0 if total <= split_size else int((total - 1) // split_size)
    return _pieces(self, [split_size] * _checked_count(full) + [total - full * split_size], dim)


@overridable
def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Any:
    """Views of consecutive pieces along `dim`, of one size or of each of the listed sizes."""
    return Tensor.split(tensor, split_size_or_sections, dim)


@composite(f"chunk({_SELF}, int chunks, int dim=0) -> Tensor(a)[]")
def chunk(self: Tensor, chunks: int, dim: int) -> Any:
    if chunks <= 0:
        raise RuntimeError(f"chunks must be greater than 0, not {chunks}")
    total = _length(self, dim)
    if total == 0:
        return _pieces(self, [0] * _checked_count(chunks), dim)
    return split_evenly.body(self, (total + chunks - 1) // chunks, dim)


for _schema, _body in {
    "split.Tensor(Tensor self, SymInt split_size": split_evenly.body,
    "split_with_sizes(Tensor self, SymInt[] split_sizes": _pieces,
    "chunk(Tensor self, int chunks": chunk.body,
}.items():
    composite(f"unsafe_{_schema}, int dim=0) -> Tensor[]", out=False)(_body)


@composite(f"unbind.int({_SELF}, int dim=0) -> Tensor(a)[]")
def unbind(self: Tensor, dim: int) -> list[Tensor]:
    return [self.select(dim, index) for index in range(_checked_count(int(self.size(dim))))]


unbind.derivatives(self=lambda grads, dim: aten.stack(grads, dim))
unbind.decomposition(unbind.body)
unbind.batching(along("dim"))


@composite(
    f"tensor_split.sections({_SELF}, SymInt sections, int dim=0) -> Tensor(a)[]",
    f"tensor_split.indices({_SELF}, SymInt[] indices, int dim=0) -> Tensor(a)[]",
    f"tensor_split.tensor_indices_or_sections({_SELF}, Tensor tensor_indices_or_sections, "
    "int dim=0) -> Tensor(a)[]",
)
def tensor_split(self: Tensor, cuts: Any, dim: int) -> Any:
    total = _length(self, dim)
    if isinstance(cuts, Tensor):
        if cuts._dtype is not dtypes.int64 or cuts.ndim > 1:
            raise RuntimeError(
                "indices or sections must be torch.int64 with at most 1 dimension, not "
                f"{cuts._dtype} {list(cuts._shape)}"
            )
        cuts = tuple([each.item() for each in cuts.unbind()]) if cuts.ndim else cuts.item()
    if isinstance(cuts, tuple):
        return [sliced(self, dim, *ends) for ends in pairwise((0, *cuts, total))]
    if cuts <= 0:
        raise RuntimeError(f"the number of sections must be greater than 0, not {cuts}")
    later = reversed(range(_checked_count(cuts)))
    return _pieces(self, [(total + each) // cuts for each in later], dim)


def _declare_axis_split(name: str, axis: int, least: int) -> None:
    @composite(
        f"{name}.int({_SELF}, int sections) -> Tensor(a)[]",
        f"{name}.array({_SELF}, int[] indices) -> Tensor(a)[]",
    )
    def along_axis(self: Tensor, cuts: Any) -> Any:
        if self.ndim < least:
            raise RuntimeError(f"expected at least {least} dimensions, not {self.ndim}")
        dim = min(axis, self.ndim - 1)
        if not isinstance(cuts, tuple) and (cuts == 0 or self._shape[dim] % cuts != 0):
            raise RuntimeError(f"size {self._shape[dim]} is not divisible into {cuts} sections")
        return tensor_split.body(self, cuts, dim)


_declare_axis_split("hsplit", axis=1, least=1)
_declare_axis_split("vsplit", axis=0, least=2)
_declare_axis_split("dsplit", axis=2, least=3)
