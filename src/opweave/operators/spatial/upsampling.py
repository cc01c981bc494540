"""Resizing signals, images and volumes. Every mode is declared from one description."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, check_shape
from opweave.core.storage import Array
from opweave.core.symbolic import sym_int
from opweave.core.tensor import Tensor
from opweave.kernels.resampling import Axis, resample
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.softmax import check_floating, check_matches
from opweave.operators.spatial.layout import by_samples, spec_like

_SCALES = {1: ["scales"], 2: ["scales_h", "scales_w"], 3: ["scales_d", "scales_h", "scales_w"]}


def _resized_shape(shape: Shape, output_size: Shape, rank: int) -> Shape:
    if len(shape) != rank + 2 or len(output_size) != rank:
        raise RuntimeError(
            f"expected a {rank + 2}D input and {rank} output sizes, "
            f"but got {list(shape)} and {list(output_size)}"
        )
    if any(size <= 0 for size in (*shape[1:], *output_size)):
        raise RuntimeError(
            "input and output sizes should be greater than 0, "
            f"but got {list(shape)} and {list(output_size)}"
        )
    check_shape(resized := (*shape[:2], *output_size))
    return resized


def _declare(name: str, rank: int, mode: str, antialias: bool = False) -> None:
    blends = not mode.startswith("nearest")
    corners = "bool align_corners, " if blends else ""
    options = corners + ", ".join(f"float? {scale}=None" for scale in _SCALES[rank])
    sizes = f"SymInt[{rank}] output_size"

    def axes(shape: Shape, output_size: Shape, rest: Sequence[Any]) -> list[Axis]:
        rows = zip(shape[2:], output_size, rest[blends:], strict=True)
        return [Axis(mode, antialias, blends and rest[0], *row) for row in rows]

    @primitive(f"{name}(Tensor self, {sizes}, {options}) -> Tensor", expose=Expose.NOWHERE)
    def forward(self: Tensor, output_size: Shape, *_: Any) -> Spec:
        if self._dtype is not dtypes.uint8:
            check_floating(self._dtype)
        return spec_like(self, _resized_shape(self._shape, output_size, rank))

    @forward.kernel
    def _(out: Spec, self: Array, output_size: Shape, *rest: Any) -> Array:
        return resample(self, axes(self.shape, output_size, rest), out.strides is not None)

    @primitive(
        f"{name}_backward(Tensor grad_output, {sizes}, SymInt[{rank + 2}] input_size, {options})"
        " -> Tensor",
        expose=Expose.NOWHERE,
        out="grad_input(grad_input)",
    )
    def backward(grad: Tensor, output_size: Shape, shape: Shape, *_: Any) -> Spec:
        check_floating(grad._dtype)
        check_matches("grad_output", grad, _resized_shape(shape, output_size, rank), grad._dtype)
        check_shape(shape)
        return spec_like(grad, shape)

    @backward.kernel
    def _(out: Spec, grad: Array, output_size: Shape, shape: Shape, *rest: Any) -> Array:
        channels_last = out.strides is not None
        return resample(grad, axes(shape, output_size, rest), channels_last, transposed=True)

    saved = ["align_corners"] * blends + _SCALES[rank]
    forward.derivative_by("self", backward.name, "output_size", "self_shape", *saved)
    backward.derivative_by("grad_output", name, "output_size", *saved)
    forward.batching(by_samples())
    backward.batching(by_samples(input_size=2))

    @composite(
        f"{name}.vec(Tensor input, SymInt[]? output_size, {corners}float[]? scale_factors)"
        " -> Tensor",
        expose=Expose.NOWHERE,
        out=False,
    )
    def _(input: Tensor, output_size: Any, *rest: Any) -> Any:
        factors = rest[-1]
        if (output_size is None) == (factors is None) or len(factors or output_size or ()) != rank:
            raise RuntimeError(f"give either output_size or scale_factors, for {rank} axes")
        if factors is not None:
            pairs = zip(input._shape[2:], factors, strict=False)
            output_size = [scaled_size(size, factor) for size, factor in pairs]
        return getattr(aten, name).default(input, output_size, *rest[:-1], *(factors or ()))


def scaled_size(size: int, factor: float) -> Any:
    # A whole factor keeps a symbolic size a plain product.
    return size * int(factor) if factor % 1 == 0 else sym_int(size * factor)


for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _declare(f"upsample_nearest{_rank}d", _rank, "nearest")
    _declare(f"_upsample_nearest_exact{_rank}d", _rank, "nearest-exact")
    _declare(f"upsample_{_prefix}linear{_rank}d", _rank, "linear")
_declare("upsample_bicubic2d", 2, "cubic")
_declare("_upsample_bilinear2d_aa", 2, "linear", antialias=True)
_declare("_upsample_bicubic2d_aa", 2, "cubic", antialias=True)
_declare("_upsample_lanczos2d_aa", 2, "lanczos", antialias=True)
