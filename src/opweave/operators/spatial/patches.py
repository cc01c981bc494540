"""Cutting images into sliding patches, and adding patches back up into images."""

from __future__ import annotations

from typing import Any

from opweave.core import devices
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite
from opweave.operators.spatial.layout import check_planes, per_axis

_OPTIONS = "int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride"
_LEAST = {"kernel_size": 1, "dilation": 1, "padding": 0, "stride": 1}


def _checked(sizes: Shape, options: tuple[Shape, ...]) -> list[Shape]:
    """The options for both axes, followed by the number of patches along each."""
    pairs = zip(_LEAST.items(), options, strict=True)
    checked = [per_axis(name, values, 2, least) for (name, least), values in pairs]
    counts = tuple(
        (size + 2 * padding - dilation * (width - 1) - 1) // stride + 1
        for size, width, dilation, padding, stride in zip(sizes, *checked, strict=True)
    )
    if any(count < 1 for count in counts):
        raise RuntimeError(f"no patch of size {list(checked[0])} fits in size {list(sizes)}")
    return [*checked, counts]


@composite(f"im2col(Tensor self, {_OPTIONS}) -> Tensor", expose=Expose.NOWHERE)
def im2col(self: Tensor, *options: Shape) -> Any:
    check_planes(self, 2)
    widths, dilations, (top, left), strides, counts = _checked(self._shape[-2:], options)
    patches = aten.constant_pad_nd(self, (left, left, top, top)) if top or left else self
    for width, dilation, stride in zip(widths, dilations, strides, strict=True):
        patches = patches.unfold(-2, dilation * (width - 1) + 1, stride)[..., ::dilation]
    columns = patches.movedim((-2, -1), (-4, -3)).clone(memory_format=devices.contiguous_format)
    shape = (self._shape[-3] * widths[0] * widths[1], counts[0] * counts[1])
    return aten._unsafe_view(columns, (*self._shape[:-3], *shape))


@composite(
    f"col2im(Tensor self, SymInt[2] output_size, {_OPTIONS}) -> Tensor", expose=Expose.NOWHERE
)
def col2im(self: Tensor, output_size: Shape, *options: Shape) -> Any:
    check_planes(self, 1)
    sizes = per_axis("output_size", output_size, 2, 0)
    widths, dilations, paddings, strides, counts = _checked(sizes, options)
    area = widths[0] * widths[1]
    if self._shape[-2] % area != 0 or self._shape[-1] != counts[0] * counts[1]:
        raise RuntimeError(
            f"expected {counts[0]} * {counts[1]} columns of a multiple of {area} values, "
            f"but got size {list(self._shape)}"
        )
    rows, columns = (
        aten.arange(width, device=self.device).unsqueeze(1) * dilation
        + aten.arange(count, device=self.device) * stride
        for width, dilation, stride, count in zip(widths, dilations, strides, counts, strict=True)
    )
    height, width = (size + 2 * padding for size, padding in zip(sizes, paddings, strict=True))
    index = (rows[:, None, :, None] * width + columns[:, None]).flatten()
    leading = (*self._shape[:-2], self._shape[-2] // area)
    values = self.reshape(*leading, index._shape[0])
    total = self.new_zeros((*leading, height * width))
    total = total.scatter_add(-1, index.expand(values._shape), values)
    image = aten._unsafe_view(total, (*leading, height, width))
    top, left = paddings
    return aten.constant_pad_nd(image, (-left, -left, -top, -top)) if top or left else image
