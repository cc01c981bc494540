"""The operators of `torch.fft`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, composite
from opweave.operators.declare.reducing import check_kind
from opweave.operators.fft.primitives import BY_COUNT, BY_ROOT, UNSCALED, check_points, resized
from opweave.operators.softmax import widened

# Gets the input, its dimensions, their sizes (-1 for the default), the scaling and the direction.
Transform = Callable[[Tensor, Shape, Shape, int, bool], Any]
_FORWARD_SCALING = {None: UNSCALED, "backward": UNSCALED, "ortho": BY_ROOT, "forward": BY_COUNT}


def _with_sizes(self: Tensor, dims: Shape, sizes: Shape) -> Tensor:
    for dim, size in zip(dims, sizes, strict=True):
        if size != -1:
            check_points(size)
            self = resized(self, dim, size)
    return self


def _general(self: Tensor, dims: Shape, sizes: Shape, scaling: int, forward: bool) -> Any:
    self = _with_sizes(self, dims, sizes).to(self._dtype.to_complex())
    return aten._fft_c2c(self, dims, scaling, forward) if dims else self.clone()


def _from_real(self: Tensor, dims: Shape, sizes: Shape, scaling: int, forward: bool) -> Any:
    half = aten._fft_r2c(_with_sizes(self, dims, sizes), dims, scaling, True)
    return half if forward else conjugate(half)


def _to_real(self: Tensor, dims: Shape, sizes: Shape, scaling: int, forward: bool) -> Any:
    if not dims:
        raise RuntimeError("a transform needs at least one dimension")
    points = 2 * (self._shape[dims[-1]] - 1) if sizes[-1] == -1 else sizes[-1]
    check_points(points)
    half = _with_sizes(self, dims, (*sizes[:-1], points // 2 + 1)).to(self._dtype.to_complex())
    return aten._fft_c2r(conjugate(half) if forward else half, dims, scaling, points)


def _along_several(
    transform: Transform, forward: bool, self: Tensor, s: Any, dim: Any, norm: str | None
) -> Any:
    if norm not in _FORWARD_SCALING:
        raise RuntimeError(f"norm must be 'backward', 'forward' or 'ortho', not {norm!r}")
    if not (self._dtype.is_floating_point or self._dtype.is_complex):
        self = self.to(dtypes.get_default_dtype())
    self = widened(self)  # there are no complex numbers of half precision
    if dim is None:
        if s is not None and len(s) > self.ndim:
            raise RuntimeError(f"got {len(s)} sizes for a tensor of {self.ndim} dimensions")
        dim = range(0 if s is None else self.ndim - len(s), self.ndim)
    if dim and not self.ndim:
        raise IndexError(f"can't transform dimension {dim[0]} of a tensor without dimensions")
    dims = geometry.wrap_dims(dim, self.ndim)
    if s is not None and len(s) != len(dims):
        raise RuntimeError(f"s and dim must be of one length, not {list(s)} and {list(dim)}")
    scaling = _FORWARD_SCALING[norm] if forward else BY_COUNT - _FORWARD_SCALING[norm]
    return transform(self, dims, (-1,) * len(dims) if s is None else s, scaling, forward)


def _along_one(
    transform: Transform, forward: bool, self: Tensor, n: int | None, dim: int, norm: str | None
) -> Any:
    if n is not None:
        check_points(n)
    return _along_several(transform, forward, self, None if n is None else (n,), (dim,), norm)


for _name, _transform, _forward in (
    ("fft", _general, True),
    ("ifft", _general, False),
    ("rfft", _from_real, True),
    ("ihfft", _from_real, False),
    ("hfft", _to_real, True),
    ("irfft", _to_real, False),
):
    for _suffix, _arguments, _body in (
        ("", "SymInt? n=None, int dim=-1", _along_one),
        ("2", "SymInt[1]? s=None, int[1] dim=[-2, -1]", _along_several),
        ("n", "SymInt[1]? s=None, int[1]? dim=None", _along_several),
    ):
        composite(
            f"fft_{_name}{_suffix}(Tensor self, {_arguments}, str? norm=None) -> Tensor",
            expose=Expose.NOWHERE,
        )(partial(_body, _transform, _forward))


def _frequencies(onesided: bool, n: int, d: float, dtype: Any, *options: Any) -> Any:
    dtype = dtype or dtypes.get_default_dtype()
    check_kind(dtype, "fc")
    if n < 0:
        raise RuntimeError(f"n must not be negative, but is {n}")
    count = n // 2 + 1 if onesided else n
    bins = aten.arange.default.call((count, dtypes.float64, *options))
    if not onesided:
        bins = aten.where(2 * bins < n, bins, bins - n)
    return (bins * (1 / (n * d) if n * d != 0 else inf)).to(dtype)


def _shifted(direction: int, self: Tensor, dim: Shape | None) -> Any:
    dims = tuple(range(self.ndim)) if dim is None else dim
    if not dims:
        return self.clone()
    return self.roll([direction * (self.size(each) // 2) for each in dims], dims)


for _name, _onesided in (("fftfreq", False), ("rfftfreq", True)):
    composite(
        f"fft_{_name}(int n, float d=1., *, ScalarType? dtype=None, Layout? layout=None,"
        " Device? device=None, bool? pin_memory=None) -> Tensor",
        expose=Expose.NOWHERE,
    )(partial(_frequencies, _onesided))

for _name, _direction in (("fftshift", 1), ("ifftshift", -1)):
    composite(
        f"fft_{_name}(Tensor self, int[1]? dim=None) -> Tensor", expose=Expose.NOWHERE, out=False
    )(partial(_shifted, _direction))
