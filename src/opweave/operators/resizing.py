"""Operators that give a tensor other sizes or another storage, in place."""

from __future__ import annotations

from typing import Any

from opweave.core import devices, geometry
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape, Strides
from opweave.core.keys import SIGNS, Key
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor, on_storage, take_data, with_signs
from opweave.operators.declare import Expose, composite
from opweave.operators.strided import check_placement

_IN_PLACE: Any = {"expose": Expose.METHOD, "tags": (Tag.inplace_view,)}


def _place(
    self: Tensor,
    storage: UntypedStorage,
    shape: Shape,
    strides: Strides | None,
    offset: int,
    signs: int = 0,
) -> Tensor:
    if storage.device != self.device:
        raise RuntimeError(f"a tensor on {self.device} can't take a storage on {storage.device}")
    length = geometry.span(shape, strides)
    if length and (needed := (offset + length) * self._dtype.itemsize) > storage._nbytes:
        storage.resize_(needed)
    if storage is not self._storage:
        self._base = None
    take_data(self, with_signs(on_storage(storage, self._dtype, shape, strides, offset), signs))
    return self


@composite(
    "resize_(Tensor(a!) self, SymInt[] size, *, MemoryFormat? memory_format=None) -> Tensor(a!)",
    **_IN_PLACE,
)
def resize_(self: Tensor, size: Shape, memory_format: devices.memory_format | None) -> Tensor:
    geometry.check_shape(size)
    if size == self._shape and memory_format is None and not self._keys & Key.Stranded.bit:
        return self
    if self.requires_grad:
        raise RuntimeError("cannot resize variables that require grad")
    order = geometry.format_order(memory_format or devices.contiguous_format, len(size))
    strides = geometry.ordered_strides(size, order)
    return _place(self, self.untyped_storage(), size, strides, self._offset, self._keys & SIGNS)


@composite(
    "resize_as_(Tensor(a!) self, Tensor the_template, *, MemoryFormat? memory_format=None)"
    " -> Tensor(a!)",
    **_IN_PLACE,
)
def resize_as_(self: Tensor, the_template: Tensor, memory_format: Any) -> Tensor:
    return self.resize_(the_template._shape, memory_format=memory_format)


@composite(
    "set_.source_Storage_storage_offset(Tensor(a!) self, Storage source, SymInt storage_offset, "
    "SymInt[] size, SymInt[] stride=[]) -> Tensor(a!)",
    **_IN_PLACE,
)
def set_window(
    self: Tensor, source: UntypedStorage, storage_offset: int, size: Shape, stride: Strides
) -> Tensor:
    check_placement(size, stride or geometry.contiguous_strides(size), storage_offset)
    return _place(self, source, size, stride or None, storage_offset)


@composite("set_.source_Storage(Tensor(a!) self, Storage source) -> Tensor(a!)", **_IN_PLACE)
def set_storage(self: Tensor, source: UntypedStorage) -> Tensor:
    return _place(self, source, (source._nbytes // self._dtype.itemsize,), None, 0)


@composite("set_.source_Tensor(Tensor(a!) self, Tensor source) -> Tensor(a!)", **_IN_PLACE)
def set_tensor(self: Tensor, source: Tensor) -> Tensor:
    if source._dtype is not self._dtype:
        raise RuntimeError(f"a tensor of {self._dtype} can't be set to one of {source._dtype}")
    window = source._shape, source._strides, source._offset
    return _place(self, source.untyped_storage(), *window, source._keys & SIGNS)


@composite("set_(Tensor(a!) self) -> Tensor(a!)", **_IN_PLACE)
def set_empty(self: Tensor) -> Tensor:
    return _place(self, UntypedStorage(0, device=self.device), (0,), None, 0)


# Having derivatives keeps these whole, so that modes and the version counter see them.
resize_.derivatives(self=lambda grad: grad)
set_tensor.derivatives(source=lambda grad: grad)
for _declaration in (set_window, set_storage, set_empty):
    _declaration.derivatives()
