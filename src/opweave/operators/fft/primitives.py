"""The three transforms that all the others are written with. NumPy computes them."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import SymInt
from opweave.core.tensor import Tensor
from opweave.operators.declare import Spec, primitive
from opweave.operators.declare.batching import along
from opweave.operators.views import replaced

# What the `normalization` argument divides a result by: nothing, the root of n, or n.
UNSCALED, BY_ROOT, BY_COUNT = range(3)
_NUMPY_NORMS: tuple[Literal["backward", "ortho", "forward"], ...] = ("backward", "ortho", "forward")
_REAL = (dtypes.float32, dtypes.float64)
_COMPLEX = (dtypes.complex64, dtypes.complex128)


def check_points(count: int) -> None:
    if count < 1:
        raise RuntimeError(f"a transform needs at least one point, not {count}")


def resized(self: Tensor, dim: int, size: int) -> Any:
    """`self` cut or padded with zeros at the end of `dim`."""
    missing = size - self._shape[dim]
    if isinstance(missing, SymInt) or missing > 0:  # a negative pad cuts, which needs no guard
        return aten.constant_pad_nd(self, (0, 0) * (self.ndim - 1 - dim % self.ndim) + (0, missing))
    return self if missing == 0 else self.narrow(dim, 0, size)


def _check(self: Tensor, dim: Shape, normalization: int, allowed: tuple[Any, ...]) -> Shape:
    if self._dtype not in allowed:
        raise RuntimeError(f"expected {allowed[0]} or {allowed[1]}, not {self._dtype}")
    if normalization not in (UNSCALED, BY_ROOT, BY_COUNT):
        raise RuntimeError(f"normalization must be 0, 1 or 2, not {normalization}")
    if not dim or not self.ndim:
        raise RuntimeError("a transform needs at least one dimension")
    dims = geometry.wrap_dims(dim, self.ndim)
    for each in dims:
        check_points(self._shape[each])
    return dims


@primitive(
    "_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor",
)
def complex_to_complex(self: Tensor, dim: Shape, normalization: int, forward: bool) -> Spec:
    _check(self, dim, normalization, _COMPLEX)
    return Spec(self._shape, self._dtype)


@complex_to_complex.kernel
def _(out: Spec, self: Array, dim: Shape, normalization: int, forward: bool) -> Array:
    if forward:
        return np.fft.fftn(self, axes=dim, norm=_NUMPY_NORMS[normalization])
    return np.fft.ifftn(self, axes=dim, norm=_NUMPY_NORMS[BY_COUNT - normalization])


@complex_to_complex.derivative("self")
def _(grad: Tensor, dim: Shape, normalization: int, forward: bool) -> Any:
    return aten._fft_c2c(grad, dim, normalization, not forward)


@primitive("_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor")
def real_to_complex(self: Tensor, dim: Shape, normalization: int, onesided: bool) -> Spec:
    last, shape = _check(self, dim, normalization, _REAL)[-1], self._shape
    sizes = replaced(shape, last, shape[last] // 2 + 1) if onesided else shape
    return Spec(sizes, self._dtype.to_complex())


@real_to_complex.kernel
def _(out: Spec, self: Array, dim: Shape, normalization: int, onesided: bool) -> Array:
    transform = np.fft.rfftn if onesided else np.fft.fftn
    return transform(self, axes=dim, norm=_NUMPY_NORMS[normalization])


@real_to_complex.derivative("self")
def _(grad: Tensor, self_shape: Shape, dim: Shape, normalization: int) -> Any:
    whole = resized(grad, dim[-1], self_shape[dim[-1]])
    return aten.real(aten._fft_c2c(whole, dim, normalization, False))


@primitive("_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor")
def complex_to_real(self: Tensor, dim: Shape, normalization: int, last_dim_size: int) -> Spec:
    last = _check(self, dim, normalization, _COMPLEX)[-1]
    check_points(last_dim_size)
    return Spec(replaced(self._shape, last, last_dim_size), self._dtype.to_real())


@complex_to_real.kernel
def _(out: Spec, self: Array, dim: Shape, normalization: int, last_dim_size: int) -> Array:
    sizes = [out.shape[each] for each in dim]
    return np.fft.irfftn(self, sizes, dim, _NUMPY_NORMS[BY_COUNT - normalization])


@complex_to_real.derivative("self")
def _(grad: Tensor, self_shape: Shape, dim: Shape, normalization: int, last_dim_size: int) -> Any:
    half, last = aten._fft_r2c(grad, dim, normalization, True), dim[-1] % grad.ndim
    # A frequency counts twice, for its mirror image too, unless it is its own.
    bins = aten.arange(half._shape[last], device=grad.device)
    counts = 1 + ((bins > 0) & (2 * bins < last_dim_size))
    weighted = half * counts.view(-1, *(1,) * (grad.ndim - 1 - last))
    return resized(weighted, last, self_shape[last])


for _transform in (complex_to_complex, real_to_complex, complex_to_real):
    _transform.batching(along("dim"))
