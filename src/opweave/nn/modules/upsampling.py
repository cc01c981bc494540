"""Layers that resize their input."""

from __future__ import annotations

from typing import Any

from opweave.core.portable import defaults
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.base.layers import describe
from opweave.nn.modules.module import Module


class Upsample(Module):
    """Resizes the dimensions after the channels, as `functional.interpolate` does."""

    _later_fields = defaults(align_corners=None, recompute_scale_factor=None)

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        if isinstance(scale_factor, list | tuple):
            scale_factor = tuple(map(float, scale_factor))
        elif scale_factor is not None:
            scale_factor = float(scale_factor)
        self.name, self.size, self.scale_factor = type(self).__name__, size, scale_factor
        self.mode, self.align_corners = mode, align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Tensor) -> Any:
        options = (self.mode, self.align_corners, self.recompute_scale_factor)
        return F.interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        return f"{describe(self, size=None, scale_factor=None)}, mode={self.mode!r}"


class UpsamplingNearest2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
