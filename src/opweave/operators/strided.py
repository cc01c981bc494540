"""`as_strided`, and the operators that write into a copy through a view."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opweave.core import devices, dtypes, geometry
from opweave.core.dispatch.interpreters import Wrapper
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.geometry import Shape, Strides
from opweave.core.keys import Key
from opweave.core.storage import UntypedStorage
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic import sym_max
from opweave.core.tensor import Tensor
from opweave.operators.declare import Window, composite, view
from opweave.operators.declare.batching import Batch, along
from opweave.operators.declare.primitive import Composite

Placement = tuple[Shape, Strides, int]


def check_placement(size: Shape, stride: Strides, offset: int) -> None:
    geometry.check_shape(size)
    if len(size) != len(stride):
        raise RuntimeError(f"sizes {list(size)} and strides {list(stride)} differ in length")
    if any(known(step < 0) for step in (*stride, offset)):
        raise RuntimeError(f"strides {list(stride)} and offset {offset} must not be negative")


def check_inside(storage: UntypedStorage, element: dtypes.dtype, placement: Placement) -> None:
    """NumPy's own check overflows on huge strides, and passes anything in an empty buffer."""
    size, stride, offset = placement
    has_data = storage._bytes is not None and 0 not in size
    if has_data and _end(placement) * element.itemsize > storage._nbytes:
        raise RuntimeError(
            f"sizes {list(size)}, strides {list(stride)} and offset {offset} of {element} are out "
            f"of bounds for a storage of {storage._nbytes} bytes"
        )


@view(
    "as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None)"
    " -> Tensor(a)",
    inplace=True,
)
def as_strided(self: Tensor, size: Shape, stride: Strides, storage_offset: int | None) -> Window:
    offset = self._offset if storage_offset is None else storage_offset
    check_placement(size, stride, offset)
    if not isinstance(self, Wrapper):  # which has no storage
        check_inside(self.untyped_storage(), self._dtype, (size, stride, offset))
    return self._dtype, size, stride, offset


def _end(placement: Placement) -> int:
    return placement[2] + geometry.span(*placement[:2])


def may_overlap(shape: Shape, strides: Strides) -> bool:
    reach = 1
    for dim in reversed(geometry.memory_order(len(shape), (shape, strides))):
        if not known(shape[dim] == 1):
            if strides[dim] < reach:
                return True
            reach += (shape[dim] - 1) * strides[dim]
    return False


def _laid_out(values: Tensor, placement: Placement, length: int) -> Any:
    """A storage of `length` with `values` at `placement`, summed where they coincide."""
    memory = values.new_zeros((length,))
    if not may_overlap(*placement[:2]):
        return aten.as_strided_scatter(memory, values, *placement)
    places = aten.arange(length, device=values.device).as_strided(*placement)
    return aten.index_add(memory, 0, places.reshape(-1), values.reshape(-1))


@as_strided.derivative("self")
def _(
    grad: Tensor,
    self_shape: Shape,
    self_strides: Strides,
    self_offset: int,
    size: Shape,
    stride: Strides,
    storage_offset: int | None,
) -> Any:
    source = (self_shape, self_strides, self_offset)
    shown = (size, stride, self_offset if storage_offset is None else storage_offset)
    length = sym_max(_end(source), _end(shown))
    memory = _laid_out(grad, shown, length)
    if may_overlap(self_shape, self_strides):
        # Elements of the source that share a place share its gradient.
        memory = memory / _laid_out(grad.new_ones(self_shape), source, length)
    return memory.as_strided(*source)


def _written_through(self: Tensor, src: Tensor, window: Callable[[Tensor], Tensor]) -> Tensor:
    target = window(self)
    if target._shape != src._shape:
        raise RuntimeError(f"src has size {list(src._shape)}, not the view's {list(target._shape)}")
    target.copy_(src)
    return self


def _with_placement(values: Tensor, placement: Placement, length: int) -> Tensor:
    """A copy of `values` at `placement` in a new storage of at least `length`."""
    shape, strides, offset = placement
    if (
        known(offset == 0)
        and geometry.is_dense_in(shape, strides)
        and known(length <= _end(placement))
    ):
        return values.clone(memory_format=devices.contiguous_format)
    return (
        values.new_zeros((sym_max(length, _end(placement)),)).as_strided(*placement).copy_(values)
    )


class _ReadsPlacement(Composite):
    """Gets arguments with flipped signs as they are, since a copy would lie elsewhere."""

    def install(self, op: OpOverload) -> None:
        super().install(op)
        for key in (Key.Conjugate, Key.Negative):
            op.register(key, self.body)


def _scatter(
    self: Tensor, src: Tensor, size: Shape, stride: Strides, storage_offset: int | None
) -> Tensor:
    shown = self._offset if storage_offset is None else storage_offset
    check_placement(size, stride, shown)
    own = (self._shape, self.stride(), self._offset)
    copy = _with_placement(self, own, _end((size, stride, shown)))
    return _written_through(copy, src, lambda whole: whole.as_strided(size, stride, shown))


as_strided_scatter = _ReadsPlacement(
    [
        "as_strided_scatter(Tensor self, Tensor src, SymInt[] size, SymInt[] stride, "
        "SymInt? storage_offset=None) -> Tensor"
    ],
    _scatter,
)


@as_strided_scatter.derivative("self", "src")
def _(
    grad: Tensor,
    self_shape: Shape,
    self_strides: Strides,
    self_offset: int,
    size: Shape,
    stride: Strides,
    storage_offset: int | None,
) -> tuple[Any, Any]:
    source = (self_shape, self_strides, self_offset)
    shown = (size, stride, self_offset if storage_offset is None else storage_offset)
    memory = _laid_out(grad, source, sym_max(_end(source), _end(shown)))
    cleared = aten.as_strided_scatter(memory, grad.new_zeros(size), *shown)
    return cleared.as_strided(*source), memory.as_strided(*shown)


@as_strided_scatter.batching
def _(batch: Batch, self: Tensor, src: Tensor, *where: Any) -> Any:
    example = batch.example[0]
    own = (example._shape, example.stride(), example._offset)
    _, size, stride, offset = as_strided.rule(example, *where)
    length = sym_max(_end(own), _end((size, stride, offset)))

    def in_rows(shape: Shape, strides: Strides, start: int) -> Placement:
        return (batch.size, *shape), (length, *strides), start

    memory = _laid_out(batch.leading(self), in_rows(*own), batch.size * length)
    memory = memory.as_strided_scatter(batch.leading(src), *in_rows(size, stride, offset))
    return memory.as_strided(*in_rows(*own))


@composite("select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor")
def select_scatter(self: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _written_through(self.clone(), src, lambda whole: whole.select(dim, index))


select_scatter.derivatives(
    self=lambda grad, src_shape, dim, index: grad.select_scatter(
        grad.new_zeros(src_shape), dim, index
    ),
    src=lambda grad, dim, index: grad.select(dim, index),
)


@select_scatter.batching
def _(batch: Batch, self: Tensor, src: Tensor, dim: int, index: int) -> Any:
    return batch.call(batch.leading(self), batch.leading(src), dim + (dim >= 0), index)


@composite(
    "slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, "
    "SymInt step=1) -> Tensor"
)
def slice_scatter(self: Tensor, src: Tensor, *bounds: Any) -> Tensor:
    return _written_through(self.clone(), src, lambda whole: aten.slice(whole, *bounds))


slice_scatter.derivatives(
    self=lambda grad, src_shape, dim, start, end, step: grad.slice_scatter(
        grad.new_zeros(src_shape), dim, start, end, step
    ),
    src=lambda grad, dim, start, end, step: aten.slice(grad, dim, start, end, step),
)
slice_scatter.batching(along("dim"))


@composite(
    "diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1) -> Tensor"
)
def diagonal_scatter(self: Tensor, src: Tensor, *where: int) -> Tensor:
    return _written_through(self.clone(), src, lambda whole: whole.diagonal(*where))


diagonal_scatter.derivatives(
    self=lambda grad, src_shape, offset, dim1, dim2: grad.diagonal_scatter(
        grad.new_zeros(src_shape), offset, dim1, dim2
    ),
    src=lambda grad, offset, dim1, dim2: grad.diagonal(offset, dim1, dim2),
)
diagonal_scatter.batching(along("dim1", "dim2"))
