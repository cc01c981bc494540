"""Extending and cropping tensors at their edges."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opweave.core import geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic import sym_max, sym_min
from opweave.core.tensor import Tensor
from opweave.kernels import elementwise
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import along
from opweave.operators.factories import element
from opweave.operators.joins import channels_last_format, in_layout_of, joined, strides_in
from opweave.operators.splits import sliced
from opweave.operators.views import replaced


def _margins(pad: Shape, ndim: int) -> list[tuple[int, int, int]]:
    """Each padded dimension, last first, with what it gains before and after."""
    if len(pad) % 2 or len(pad) > 2 * ndim:
        raise RuntimeError(
            f"padding {list(pad)} must be pairs, at most one for each of {ndim} dimensions"
        )
    return [(ndim - 1 - index // 2, pad[index], pad[index + 1]) for index in range(0, len(pad), 2)]


def _check_crop(size: int, before: int, after: int) -> None:
    if size + sym_min(before, 0) + sym_min(after, 0) < 0:
        raise RuntimeError(f"padding ({before}, {after}) removes more than the size {size}")


@primitive(
    "constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor", expose=Expose.FUNCTION
)
def constant_pad_nd(self: Tensor, pad: Shape, value: Any) -> Spec:
    sizes = list(self._shape)
    for dim, before, after in _margins(pad, self.ndim):
        _check_crop(sizes[dim], before, after)
        sizes[dim] += before + after
    geometry.check_shape(sizes)
    if isinstance(value, int | float | complex) and value:
        element(value, self._dtype)  # a compiled program may never fill anything with it
    return Spec(sizes, self._dtype, strides_in(channels_last_format(self), tuple(sizes)))


@constant_pad_nd.kernel
def _(out: Spec, self: Array, pad: Shape, value: Any) -> Array:
    inner = result = out.allocate()
    filler = element(value, out.dtype)
    for dim, before, after in _margins(pad, self.ndim):
        outer = (slice(None),) * dim
        self = self[*outer, max(-before, 0) : self.shape[dim] + min(after, 0)]
        start = max(before, 0)
        end = start + self.shape[dim]
        inner[*outer, :start] = inner[*outer, end:] = filler
        inner = inner[*outer, start:end]
    elementwise.copy(inner, self)
    return result


constant_pad_nd.derivatives(
    self=lambda grad, pad: aten.constant_pad_nd(grad, [-each for each in pad])
)
constant_pad_nd.batching(along())


def _reflection(self: Tensor, dim: int, before: int, after: int) -> list[Tensor]:
    size = self._shape[dim]
    if before >= size or after >= size:
        raise RuntimeError(f"padding ({before}, {after}) must be less than the size {size}")
    head, tail = sliced(self, dim, 1, before + 1), sliced(self, dim, size - 1 - after, size - 1)
    return [head.flip(dim), self, tail.flip(dim)]


def _replication(self: Tensor, dim: int, before: int, after: int) -> list[Tensor]:
    head = sliced(self, dim, 0, 1).expand(replaced(self._shape, dim, before))
    return [head, self, sliced(self, dim, -1, None).expand(replaced(self._shape, dim, after))]


def _check_batch(self: Tensor, pad: Shape) -> None:
    count = len(pad) // 2
    if self.ndim - count not in (1, 2) or any(known(n == 0) for n in self._shape[-count - 1 :]):
        raise RuntimeError(
            f"padding {count} dimensions needs a tensor of {count + 1} or {count + 2}, empty only "
            f"in its batch, not one of size {list(self._shape)}"
        )


def _extended(pieces: Callable[..., list[Tensor]], count: int, self: Tensor, pad: Shape) -> Any:
    """Extend each dimension with `pieces` made from all of it, and only then crop it."""
    if len(pad) != 2 * count:
        raise RuntimeError(f"expected {2 * count} amounts of padding, not {list(pad)}")
    _check_batch(self, pad)
    crop: list[int] = []
    original = self
    for dim, before, after in _margins(pad, self.ndim):
        if self._shape[dim] + before + after < 1:
            raise RuntimeError(f"padding ({before}, {after}) leaves nothing of {self._shape[dim]}")
        self = joined(pieces(self, dim, sym_max(before, 0), sym_max(after, 0)), dim)
        crop += sym_min(before, 0), sym_min(after, 0)
    if not all(known(each == 0) for each in crop):
        self = aten.constant_pad_nd(self, crop)
    return in_layout_of(original, self) if self.ndim == count + 2 else self


for _name, _pieces in {"reflection": _reflection, "replication": _replication}.items():
    for _count in (1, 2, 3):
        composite(
            f"{_name}_pad{_count}d(Tensor self, SymInt[{2 * _count}] padding) -> Tensor",
            expose=Expose.NOWHERE,
        )(partial(_extended, _pieces, _count))


def _wrapped_around(self: Tensor, pad: Shape) -> Tensor:
    for dim, before, after in _margins(pad, self.ndim):
        _check_crop(self._shape[dim], before, after)
        self = sliced(self, dim, sym_max(-before, 0), self._shape[dim] + sym_min(after, 0))
        size = self._shape[dim]
        if before > size or after > size:
            raise RuntimeError(f"padding ({before}, {after}) wraps around size {size} twice")
        head = sliced(self, dim, size - sym_max(before, 0), size)
        self = joined([head, self, sliced(self, dim, 0, sym_max(after, 0))], dim)
    return self


@composite(
    'pad(Tensor self, SymInt[] pad, str mode="constant", float? value=None) -> Tensor',
    expose=Expose.NOWHERE,
    out=False,
)
def pad_(self: Tensor, pad: Shape, mode: str, value: float | None) -> Any:
    count = len(_margins(pad, self.ndim))
    if mode == "constant":
        return aten.constant_pad_nd.default.call((self, pad, 0 if value is None else value))
    if mode not in ("reflect", "replicate", "circular"):
        raise NotImplementedError(f"unknown padding mode {mode!r}")
    if value:
        raise RuntimeError(f"padding mode {mode!r} takes no value, but got {value}")
    if count not in (1, 2, 3) or self.ndim - count not in (1, 2):
        raise NotImplementedError(
            f"mode {mode!r} pads 1 to 3 dimensions that follow 1 or 2 others, not {count} of "
            f"{self.ndim}"
        )
    if mode == "circular":
        return _wrapped_around(self, pad)
    return _extended(_reflection if mode == "reflect" else _replication, count, self, pad)
