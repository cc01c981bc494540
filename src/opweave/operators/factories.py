"""Tensors made from sizes and a value."""

from __future__ import annotations

import cmath
from typing import Any

import numpy as np

from opweave.core import devices, dtypes, flags, geometry, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo, iinfo
from opweave.kernels.elementwise import converted
from opweave.operators.declare import Expose, Spec, composite, mutation, primitive
from opweave.operators.declare.batching import Batch, along
from opweave.operators.declare.declaration import functions
from opweave.operators.strided import check_placement

# The group of arguments that every factory has, and that `out=` variants lack.
OPTIONS = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
LIKE_OPTIONS = f"{OPTIONS}, MemoryFormat? memory_format=None"
Format = devices.memory_format | None


def element(value: Any, dtype: dtypes.dtype) -> Any:
    """A Python number as an element of `dtype`. Refuses one that the dtype can't hold."""
    if isinstance(value, complex) and dtype.kind not in "cb":
        fits, value = value.imag == 0, value.real
    else:
        fits = True
    if dtype.kind in "iu":
        limits = iinfo(dtype)
        # A negative integer wraps around in an unsigned type, as masks such as -1 rely on.
        lowest = -limits.max if dtype.kind == "u" and type(value) is int else limits.min
        fits = fits and lowest <= value <= limits.max
    elif dtype is dtypes.float8_e4m3fn and fits:
        return converted(np.array(value * 1.0), dtype.numpy)
    elif dtype.kind == "f" and abs(value) > 128:
        fits = fits and (not cmath.isfinite(value) or abs(value) <= finfo(dtype).max)
    if not fits:
        raise RuntimeError(f"value {value} cannot be converted to type {dtype} without overflow")
    return np.array(value if dtype.kind in "iub" else value * 1.0).astype(dtype.numpy)


@primitive(f"empty.memory_format(SymInt[] size, *, {LIKE_OPTIONS}) -> Tensor", out="out")
def empty(size: Shape, dtype: dtypes.dtype | None, *options: Any) -> Spec:
    geometry.check_shape(size)
    order = geometry.format_order(options[-1] or devices.contiguous_format, len(size))
    return Spec(size, dtype or dtypes.get_default_dtype(), geometry.ordered_strides(size, order))


@primitive(f"empty_like(Tensor self, *, {LIKE_OPTIONS}) -> Tensor", expose=Expose.FUNCTION)
def empty_like(self: Tensor, dtype: dtypes.dtype | None, *options: Any) -> Spec:
    return Spec.like(self, dtype, memory_format=options[-1])


@empty.kernel
@empty_like.kernel
def _(out: Spec, *args: Any) -> Array:
    array = out.allocate()
    if flags.deterministic.get() and flags.fill_uninitialized_memory.get():
        kind = out.dtype.kind
        array[...] = np.nan if kind in "fc" else np.iinfo(array.dtype).max if kind != "b" else True
    return array


empty_like.derivatives()
empty_like.batching(along())


@primitive(f"full(SymInt[] size, Scalar fill_value, *, {OPTIONS}) -> Tensor")
def full(size: Shape, fill_value: Any, dtype: dtypes.dtype | None, *options: Any) -> Spec:
    geometry.check_shape(size)
    return Spec(size, dtype or promotion.number_dtype(fill_value))


@primitive(
    f"full_like(Tensor self, Scalar fill_value, *, {LIKE_OPTIONS}) -> Tensor",
    expose=Expose.FUNCTION,
)
def full_like(self: Tensor, fill_value: Any, dtype: dtypes.dtype | None, *options: Any) -> Spec:
    return Spec.like(self, dtype, memory_format=options[-1])


@full.kernel
@full_like.kernel
def _(out: Spec, source: Any, fill_value: Any, *options: Any) -> Array:
    array = out.allocate()
    array[...] = element(fill_value, out.dtype)
    return array


full_like.derivatives()
full_like.batching(along())


@composite(f"scalar_tensor(Scalar s, *, {OPTIONS}) -> Tensor")
def scalar_tensor(s: Any, dtype: dtypes.dtype | None, *options: Any) -> Any:
    return aten.full.default.call(((), s, dtype or dtypes.get_default_dtype(), *options))


def _batched_size(batch: Batch, self: Tensor, size: Shape, *rest: Any) -> Any:
    """A tensor made from a mapped one is mapped too, so that mapped values can be written to it."""
    return batch.call(self, (batch.size, *size), *rest)


@composite(
    f"new_full(Tensor self, SymInt[] size, Scalar fill_value, *, {OPTIONS}) -> Tensor",
    expose=Expose.METHOD,
)
def new_full(
    self: Tensor, size: Shape, fill_value: Any, dtype: Any, layout: Any, device: Any, pin: Any
) -> Any:
    return aten.full.default.call(
        (size, fill_value, dtype or self._dtype, layout, device or self.device, pin)
    )


new_full.derivatives()
new_full.batching(_batched_size)


@composite(f"new_empty(Tensor self, SymInt[] size, *, {OPTIONS}) -> Tensor", expose=Expose.METHOD)
def new_empty(self: Tensor, size: Shape, dtype: Any, layout: Any, device: Any, pin: Any) -> Any:
    return aten.empty.memory_format.call(
        (size, dtype or self._dtype, layout, device or self.device, pin, None)
    )


new_empty.derivatives()
new_empty.batching(_batched_size)


@composite(f"empty_strided(SymInt[] size, SymInt[] stride, *, {OPTIONS}) -> Tensor")
def empty_strided(size: Shape, stride: Shape, *options: Any) -> Any:
    check_placement(size, stride, 0)
    memory = aten.empty.memory_format.call(((geometry.span(size, stride),), *options, None))
    return memory.as_strided_(size, stride)


@composite(f"empty_permuted(SymInt[] size, int[] physical_layout, *, {OPTIONS}) -> Tensor")
def empty_permuted(size: Shape, physical_layout: Shape, *options: Any) -> Any:
    if sorted(physical_layout) != list(range(len(size))):
        raise RuntimeError(f"{list(physical_layout)} is no order of {len(size)} dimensions")
    strides = geometry.ordered_strides(size, physical_layout) or geometry.contiguous_strides(size)
    return empty_strided.body(size, strides, *options)


@composite(
    f"new_empty_strided(Tensor self, SymInt[] size, SymInt[] stride, *, {OPTIONS}) -> Tensor",
    expose=Expose.METHOD,
)
def new_empty_strided(
    self: Tensor, size: Shape, stride: Shape, dtype: Any, layout: Any, device: Any, pin: Any
) -> Any:
    return empty_strided.body(
        size, stride, dtype or self._dtype, layout, device or self.device, pin
    )


@composite(f"eye.m(SymInt n, SymInt m, *, {OPTIONS}) -> Tensor")
def eye(n: int, m: int, *options: Any) -> Any:
    matrix = aten.zeros.default.call(((n, m), *options))
    matrix.diagonal().fill_(1)
    return matrix


@composite(f"eye(SymInt n, *, {OPTIONS}) -> Tensor")
def eye_square(n: int, *options: Any) -> Any:
    return eye.body(n, n, *options)


def _declare_constant(name: str, value: int) -> None:
    @composite(f"{name}(SymInt[] size, *, {OPTIONS}) -> Tensor")
    def sized(size: Shape, dtype: dtypes.dtype | None, *options: Any) -> Any:
        return aten.full.default.call((size, value, dtype or dtypes.get_default_dtype(), *options))

    @composite(f"{name}_like(Tensor self, *, {LIKE_OPTIONS}) -> Tensor", expose=Expose.FUNCTION)
    def like(self: Tensor, *options: Any) -> Any:
        return aten.full_like.default.call((self, value, *options))

    @composite(
        f"new_{name}(Tensor self, SymInt[] size, *, {OPTIONS}) -> Tensor", expose=Expose.METHOD
    )
    def new(self: Tensor, size: Shape, *options: Any) -> Any:
        return aten.new_full.default.call((self, size, value, *options))


_declare_constant("zeros", 0)
_declare_constant("ones", 1)


@mutation("fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!)")
def fill_(self: Tensor, value: Any) -> None:
    """Any number fits any shape."""


@fill_.kernel
def _(self: Array, value: Any) -> None:
    self[...] = element(value, dtypes.from_numpy(self.dtype))


fill_.derivatives(self=lambda grad: aten.zeros_like(grad))
fill_.batching(along())


@composite("fill_.Tensor(Tensor(a!) self, Tensor value) -> Tensor(a!)")
def fill_tensor(self: Tensor, value: Tensor) -> Tensor:
    if value.ndim:
        raise RuntimeError(f"the value must have no dimensions, but has size {list(value.shape)}")
    return self.copy_(value)


functions["fill"] = "fill"


@composite("zero_(Tensor(a!) self) -> Tensor(a!)")
def zero_(self: Tensor) -> Tensor:
    return self.fill_(0)
