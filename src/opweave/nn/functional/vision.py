"""Resizing, warping and cutting up images."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor
from opweave.operators.spatial.sampling import INTERPOLATIONS, PADDINGS
from opweave.operators.spatial.upsampling import scaled_size

Sizes = int | Sequence[int]

# The operator of each mode, and the numbers of axes that it takes.
_ANY_RANK = (1, 2, 3)
_COPYING = {
    "nearest": ("upsample_nearest{}d", _ANY_RANK),
    "nearest-exact": ("_upsample_nearest_exact{}d", _ANY_RANK),
    "area": ("adaptive_avg_pool{}d", _ANY_RANK),
}
_BLENDING = {
    "linear": ("upsample_linear1d", (1,)),
    "bilinear": ("upsample_bilinear2d", (2,)),
    "trilinear": ("upsample_trilinear3d", (3,)),
    "bicubic": ("upsample_bicubic2d", (2,)),
}
_FILTERING = {mode: (f"_upsample_{mode}2d_aa", (2,)) for mode in ("bilinear", "bicubic", "lanczos")}


def _for_axes(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"the input has {rank} spatial dimensions, but {name} is {value}")
    return values


def _resizing_operator(mode: str, rank: int, align_corners: bool | None, antialias: bool) -> Any:
    if mode in _COPYING and align_corners is not None:
        raise ValueError(f"align_corners can only be set with an interpolating mode, not {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("mode 'lanczos' needs antialias=True, and no align_corners")
    name, ranks = (_FILTERING if antialias else _COPYING | _BLENDING).get(mode, ("", ()))
    if rank not in ranks:
        if antialias:
            raise ValueError(f"antialias needs a 4D input and one of the modes {list(_FILTERING)}")
        raise NotImplementedError(f"there is no mode {mode!r} for a {rank + 2}D input")
    return getattr(aten, name.format(rank))


@overridable
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Resize the dimensions after the channels, to `size` or by `scale_factor`.

    With `recompute_scale_factor`, positions follow from the rounded size and not from the factor.
    """
    rank, factors = input.ndim - 2, None
    if (size is None) == (scale_factor is None):
        raise ValueError("exactly one of size and scale_factor must be given")
    if size is not None:
        if recompute_scale_factor:
            raise ValueError("recompute_scale_factor has no meaning with an explicit size")
        size = _for_axes("size", size, rank)
        if any(isinstance(each, float) for each in size):
            raise TypeError(f"size must be made of integers, not {size}")
    else:
        factors = [float(each) for each in _for_axes("scale_factor", scale_factor, rank)]
        if recompute_scale_factor or mode == "area":
            size, factors = list(map(scaled_size, input.shape[2:], factors)), None
    operator = _resizing_operator(mode, rank, align_corners, antialias)
    if mode == "area":
        return operator(input, size)
    corners = () if mode in _COPYING else (bool(align_corners),)
    return operator.vec(input, size, *corners, factors)


def _renamed(name: str, *args: Any) -> Any:
    warnings.warn(f"{name} is deprecated: use interpolate", stacklevel=3)
    return interpolate(*args)


def upsample(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Any:
    """An old name of `interpolate`."""
    return _renamed("upsample", input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Any:
    """An old name of `interpolate`."""
    return _renamed("upsample_nearest", input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Any:
    """An old name of bilinear `interpolate` with aligned corners."""
    return _renamed("upsample_bilinear", input, size, scale_factor, "bilinear", True)


def _code(name: str, value: str, choices: Sequence[str]) -> int:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    return choices.index(value)


@overridable
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    """Read `input` at the points `(x, y[, z])` of `grid`, where -1 and 1 are its edges."""
    codes = _code("mode", mode, INTERPOLATIONS), _code("padding_mode", padding_mode, PADDINGS)
    return aten.grid_sampler(input, grid, *codes, bool(align_corners))


@overridable
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Any:
    """The grid with which `grid_sample` applies the matrices `theta` and gives `size`."""
    rank = len(size) - 2
    if rank not in (2, 3):
        raise NotImplementedError(f"size must have 4 or 5 elements, not {list(size)}")
    if not theta.is_floating_point() or theta.shape[1:] != (rank, rank + 1):
        raise ValueError(
            f"expected floating point matrices of size (N, {rank}, {rank + 1}), "
            f"but got {theta.dtype} of size {list(theta.shape)}"
        )
    if any(each <= 0 for each in size):
        raise ValueError(f"size must be positive, not {list(size)}")
    return aten.affine_grid_generator(theta, size, bool(align_corners))


@overridable
def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Any:
    """The sliding patches of images, each flattened into a column."""
    return aten.im2col(input, kernel_size, dilation, padding, stride)


@overridable
def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Any:
    """Add columns, such as `unfold` gives, back into images."""
    return aten.col2im(input, output_size, kernel_size, dilation, padding, stride)
