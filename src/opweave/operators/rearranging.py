"""Copies with the elements reordered or repeated."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import devices, dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic import sym_max
from opweave.core.tensor import Tensor
from opweave.kernels import elementwise
from opweave.operators.declare import UNKNOWN, Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.joins import in_layout_of, joined
from opweave.operators.splits import sliced
from opweave.operators.views import replaced, reshaped_copy


@primitive("flip(Tensor self, int[] dims) -> Tensor")
def flip(self: Tensor, dims: Shape) -> Spec:
    geometry.wrap_dims(dims, self.ndim)
    return Spec.like(self)


@flip.kernel
def _(out: Spec, self: Array, dims: Shape) -> Array:
    result = out.allocate()
    elementwise.copy(result, np.flip(self, dims) if self.ndim else self)
    return result


flip.derivatives(self=lambda grad, dims: grad.flip(dims))
flip.batching(along("dims"))


def _declare_mirror(name: str, dim: int) -> None:
    @composite(f"{name}(Tensor self) -> Tensor")
    def mirrored(self: Tensor) -> Tensor:
        if self.ndim <= dim:
            raise RuntimeError(f"expected at least {dim + 1} dimensions, not {self.ndim}")
        return self.flip(dim)


_declare_mirror("flipud", 0)
_declare_mirror("fliplr", 1)


@composite("rot90(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor")
def rot90(self: Tensor, k: int, dims: Shape) -> Tensor:
    if len(dims) != 2 or self.ndim < 2:
        raise RuntimeError(f"dims {list(dims)} are no plane of {self.ndim} dimensions")
    first, second = geometry.wrap_dims(dims, self.ndim)
    if k % 2:
        return self.flip(second if k % 4 == 1 else first).transpose_(first, second)
    return self.flip(dims) if k % 4 else self.clone(memory_format=devices.contiguous_format)


@composite("roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor")
def roll(self: Tensor, shifts: Shape, dims: Shape) -> Any:
    if not dims and len(shifts) == 1:
        return aten._unsafe_view(roll.body(self.reshape(-1), shifts, (0,)), self._shape)
    if not shifts or len(shifts) != len(dims):
        raise RuntimeError(f"shifts {list(shifts)} and dims {list(dims)} must pair up")
    if known(self.numel() == 0):
        return self.clone()
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % sym_max(self.size(dim), 1)
        self = joined([sliced(self, dim, cut, None), sliced(self, dim, 0, cut)], dim)
    return self


@composite("repeat(Tensor self, SymInt[] repeats) -> Tensor", expose=Expose.METHOD)
def repeat(self: Tensor, repeats: Shape) -> Any:
    if len(repeats) < self.ndim or any(known(count < 0) for count in repeats):
        raise RuntimeError(
            f"repeats {list(repeats)} must have a count of 0 or more for each of {self.ndim} "
            "dimensions"
        )
    shape = (1,) * (len(repeats) - self.ndim) + self._shape
    pairs = list(zip(repeats, shape, strict=True))
    # Each repeated dimension gets one before it to count the copies.
    own: list[int] = []
    spread: list[int] = []
    for count, size in pairs:
        if not known(count == 1):
            own.append(1)
            spread.append(count)
        if not known(size == 1):
            own.append(size)
            spread.append(size)
    return reshaped_copy(self.view(own).expand(spread), [count * size for count, size in pairs])


@composite("tile(Tensor self, SymInt[] dims) -> Tensor")
def tile(self: Tensor, dims: Shape) -> Tensor:
    return self.repeat((1,) * (self.ndim - len(dims)) + dims)


def _check_output_size(output_size: int | None, total: int) -> None:
    if output_size is not None and output_size != total:
        raise RuntimeError(f"output_size is {output_size}, but the repeats sum to {total}")


@primitive(
    "repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor",
    tags=(Tag.dynamic_output_shape,),
)
def repeated_indices(repeats: Tensor, output_size: int | None) -> Spec:
    if repeats.ndim != 1:
        raise RuntimeError(f"repeats must have 1 dimension, not size {list(repeats._shape)}")
    if repeats._dtype not in (dtypes.int64, dtypes.int32):
        raise NotImplementedError(f"repeats must be int32 or int64, not {repeats._dtype}")
    if output_size is None:
        return Spec((UNKNOWN,), repeats._dtype)
    geometry.check_shape((output_size,))
    return Spec((output_size,), repeats._dtype)


@repeated_indices.kernel
def _(out: Spec, repeats: Array, output_size: int | None) -> Array:
    if repeats.size and repeats.min() < 0:
        raise RuntimeError(f"repeats can not be negative, but one is {repeats.min()}")
    # An integer sum could wrap around, which NumPy would not notice before writing.
    if repeats.sum(dtype=np.float64) >= 2.0**53:
        raise RuntimeError("the sum of the repeats is too large to allocate")
    _check_output_size(output_size, int(repeats.sum()))
    return np.repeat(np.arange(repeats.size, dtype=repeats.dtype), repeats)


repeated_indices.derivatives()


@composite(
    "repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, "
    "SymInt? output_size=None) -> Tensor",
    "repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, "
    "SymInt? output_size=None) -> Tensor",
    out=False,
)
def repeat_interleave(self: Tensor, repeats: Any, dim: int | None, output_size: int | None) -> Any:
    if dim is None:
        self, dim = self.flatten(), 0
    size, dim = self.size(dim), wrap_dim(dim, self.ndim)
    if isinstance(repeats, Tensor):
        if repeats._shape not in ((size,), (1,), ()):
            raise RuntimeError(
                f"repeats of size {list(repeats._shape)} don't fit dimension {dim} of size {size}"
            )
        indices = aten.repeat_interleave.Tensor(repeats.expand(size), output_size=output_size)
        return aten.index_select(self, dim, indices)
    if known(repeats < 0):
        raise RuntimeError(f"repeats can not be negative, but is {repeats}")
    _check_output_size(output_size, size * repeats)
    spaced = self.unsqueeze(dim + 1)
    spread = spaced.expand(replaced(spaced._shape, dim + 1, repeats))
    return reshaped_copy(spread, replaced(self._shape, dim, size * repeats))


def _image_sizes(self: Tensor, factor: int) -> tuple[Shape, int, int, int]:
    if self.ndim < 3 or factor <= 0:
        raise RuntimeError(
            f"expected at least 3 dimensions and a positive factor, not {self.ndim} and {factor}"
        )
    channels, height, width = self._shape[-3:]
    return self._shape[:-3], channels, height, width


@composite("pixel_shuffle(Tensor self, int upscale_factor) -> Tensor", expose=Expose.FUNCTION)
def pixel_shuffle(self: Tensor, factor: int) -> Tensor:
    batch, channels, height, width = _image_sizes(self, factor)
    if channels % factor**2 != 0:
        raise RuntimeError(f"{channels} channels are not divisible by the square of {factor}")
    channels //= factor**2
    blocks = self.unflatten(-3, (channels, factor, factor)).movedim((-4, -3), (-3, -1))
    shape = (*batch, channels, height * factor, width * factor)
    return in_layout_of(self, reshaped_copy(blocks, shape))


@composite("pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor", expose=Expose.FUNCTION)
def pixel_unshuffle(self: Tensor, factor: int) -> Tensor:
    batch, channels, height, width = _image_sizes(self, factor)
    if height % factor != 0 or width % factor != 0:
        raise RuntimeError(f"height {height} and width {width} must be divisible by {factor}")
    height, width = height // factor, width // factor
    blocks = self.view(*batch, channels, height, factor, width, factor).movedim((-3, -1), (-4, -3))
    return in_layout_of(self, reshaped_copy(blocks, (*batch, channels * factor**2, height, width)))


def _shuffled_channels(self: Tensor, groups: int) -> Tensor:
    if self.ndim < 3 or groups <= 0 or self._shape[1] % groups != 0:
        raise RuntimeError(
            f"expected at least 3 dimensions with channels that divide into {groups} groups, not "
            f"size {list(self._shape)}"
        )
    grouped = self.unflatten(1, (groups, self._shape[1] // groups))
    return in_layout_of(self, reshaped_copy(grouped.transpose(1, 2), self._shape))


for _name in ("channel_shuffle", "native_channel_shuffle"):
    composite(f"{_name}(Tensor self, SymInt groups) -> Tensor", expose=Expose.FUNCTION)(
        _shuffled_channels
    )
