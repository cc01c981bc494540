"""Copying and converting tensors."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from opweave.core import devices, dtypes, geometry
from opweave.core.dispatch.binding import Style
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import add_method, bind, tensor_method
from opweave.core.dispatch.tags import Tag
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import elementwise
from opweave.operators.declare import Expose, NumberSpec, Spec, composite, mutation, primitive
from opweave.operators.declare.batching import Batch, along

Format = devices.memory_format | None


def _convert(out: Array, source: Array) -> Array:
    if source.dtype.kind == "c" and out.dtype.kind not in "cb":
        warnings.warn("converting complex values to real discards the imaginary part", stacklevel=2)
        source = source.real
    elementwise.copy(out, source)
    return out


@mutation(
    "copy_(Tensor(a!) self, Tensor src, bool non_blocking=False) -> Tensor(a!)",
    expose=Expose.METHOD,
    numbers=("src",),
)
def copy_(self: Tensor, src: Any, non_blocking: bool) -> None:
    if isinstance(src, Tensor):
        geometry.check_expands_to(src._shape, self._shape)


@copy_.kernel
def _(self: Array, src: Any, non_blocking: bool) -> None:
    _convert(self, np.asarray(src))


copy_.derivatives(self=lambda grad: aten.zeros_like(grad), src=lambda grad: grad)


@copy_.batching
def _(batch: Batch, self: Tensor, src: Any, non_blocking: bool) -> Any:
    source = batch.aligned(src, batch.rank(self)) if isinstance(src, Tensor) else src
    return batch.call(batch.leading(self), source, non_blocking)


@primitive("clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor")
def clone(self: Tensor, memory_format: Format) -> Spec:
    return Spec.like(self, None, memory_format)


@clone.kernel
def _(out: Spec, self: Array, memory_format: Format) -> Array:
    return _convert(out.allocate(), self)


clone.derivatives(self=lambda grad: grad)
clone.batching(along())


@composite(
    "contiguous(Tensor(a) self, *, MemoryFormat memory_format=contiguous_format) -> Tensor(a)",
    expose=Expose.METHOD,
)
def contiguous(self: Tensor, memory_format: devices.memory_format) -> Tensor:
    return self if self.is_contiguous(memory_format) else self.clone(memory_format=memory_format)


@primitive(
    "_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, "
    "bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor",
    expose=Expose.NOWHERE,
)
def _to_copy(self: Tensor, dtype: Any, layout: Any, device: Any, *rest: Any) -> Spec:
    if self.is_meta and device is not None and device.type != "meta":
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    return Spec.like(self, dtype, memory_format=rest[-1])


@_to_copy.kernel
def _(out: Spec, self: Array, *options: Any) -> Array:
    return _convert(out.allocate(), self)


_to_copy.derivatives(self=lambda grad: grad)
_to_copy.batching(along())


def _to(self: Tensor, device: Any, dtype: Any, copy: bool, memory_format: Format) -> Any:
    moves = device is not None and device.type != self.device.type
    laid_out = memory_format is None or memory_format is devices.preserve_format
    if not (copy or moves) and (dtype is None or dtype is self._dtype):  # noqa: SIM102
        if laid_out or self.is_contiguous(memory_format):  # type: ignore[arg-type]
            return self
    place = device if moves else None
    return aten._to_copy.default.call((self, dtype, None, place, None, False, memory_format))


_TO_OPTIONS = "bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None"


@composite(
    f"to.dtype(Tensor(a) self, ScalarType dtype, {_TO_OPTIONS}) -> Tensor(a)", expose=Expose.METHOD
)
def to_dtype(self: Tensor, dtype: Any, non_blocking: bool, copy: bool, order: Format) -> Any:
    return _to(self, None, dtype, copy, order)


@composite(
    f"to.other(Tensor(a) self, Tensor other, {_TO_OPTIONS}) -> Tensor(a)", expose=Expose.METHOD
)
def to_other(self: Tensor, other: Tensor, non_blocking: bool, copy: bool, order: Format) -> Any:
    return _to(self, other.device, other._dtype, copy, order)


# Wider than aten's schema, which Python callers never see: there, both arguments are optional.
@composite(
    f"to.device(Tensor(a) self, Device? device=None, ScalarType? dtype=None, {_TO_OPTIONS})"
    " -> Tensor(a)",
    expose=Expose.METHOD,
)
def to_device(
    self: Tensor, device: Any, dtype: Any, non_blocking: bool, copy: bool, order: Format
) -> Any:
    return _to(self, device, dtype, copy, order)


@composite("type_as(Tensor self, Tensor other) -> Tensor", expose=Expose.METHOD, out=False)
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return self.to(other)


def _add_cast(name: str, dtype: dtypes.dtype) -> None:
    def cast(self: Tensor, memory_format: Format = None) -> Tensor:
        return self.to(dtype, memory_format=memory_format)

    cast.__name__ = name
    tensor_method(overridable(cast))


for _name in (
    "bool",
    "short",
    "int",
    "long",
    "half",
    "bfloat16",
    "float",
    "double",
    "cfloat",
    "cdouble",
):
    _add_cast(_name, dtypes.BY_NAME[_name])
_add_cast("byte", dtypes.uint8)
_add_cast("char", dtypes.int8)


@tensor_method
@overridable
def cpu(self: Tensor, memory_format: Format = None) -> Tensor:
    return self.to(devices.CPU, memory_format=memory_format)


@tensor_method
def cuda(self: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    return self.to("cuda")


@primitive(
    "_local_scalar_dense(Tensor self) -> Scalar",
    expose=Expose.NOWHERE,
    tags=(Tag.data_dependent_output,),
)
def _local_scalar_dense(self: Tensor) -> Spec:
    if self.numel() != 1:
        raise RuntimeError(f"a Tensor with {self.numel()} elements cannot be converted to Scalar")
    return NumberSpec(self._dtype)


@_local_scalar_dense.kernel
def _(out: Spec, self: Array) -> Any:
    return self.item()


add_method("item", bind("_local_scalar_dense", "item", Style.METHOD))
