"""Convolution layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from opweave.core.portable import defaults
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.base.layers import add_optional, describe, new_parameter, repeated
from opweave.nn.modules.linear import reset_affine
from opweave.nn.modules.module import Module

Sizes = int | Sequence[int]
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Module):
    _dimensions: ClassVar[int]
    _derived_fields = ("_reversed_padding_repeated_twice", "transposed")
    _later_fields = defaults(padding_mode="zeros")
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if groups <= 0 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{in_channels=} and {out_channels=} must be divisible by {groups=}")
        modes = _PADDING_MODES[:1] if self.transposed else _PADDING_MODES
        if padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, not {padding_mode!r}")
        self.in_channels: int = in_channels
        self.out_channels, self.groups = out_channels, groups
        self.kernel_size, self.stride, self.dilation, self.output_padding = (
            repeated(each, self._dimensions) for each in (kernel_size, stride, dilation, 0)
        )
        self.padding: Any = padding
        if not isinstance(padding, str):
            self.padding = repeated(padding, self._dimensions)
        elif padding != "valid" and (padding != "same" or set(self.stride) != {1}):
            raise ValueError(f"padding may be 'valid', or 'same' at stride 1; got {padding!r}")
        self.padding_mode = padding_mode
        rows, columns = (
            (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        )
        shape = (rows, columns // groups, *self.kernel_size)
        self.weight = new_parameter(*shape, device=device, dtype=dtype)
        add_optional(self, "bias", bias, out_channels, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_affine(self.weight, self.bias)

    def _reach(self, dim: int) -> int:
        return self.dilation[dim] * (self.kernel_size[dim] - 1)

    @property
    def _reversed_padding_repeated_twice(self) -> list[int]:
        """The padding in the form that `pad` takes."""
        edges = []
        for dim in reversed(range(self._dimensions)):
            if isinstance(self.padding, str):
                total = self._reach(dim) if self.padding == "same" else 0
            else:
                total = 2 * self.padding[dim]
            edges += [total // 2, total - total // 2]
        return edges

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self._dimensions - 1]
        return convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._dimensions, (1,) * self._dimensions
        usual = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        parts = [
            f"{self.in_channels}, {self.out_channels}",
            describe(self, "kernel_size", "stride", **usual),
            "bias=False" if self.bias is None else "",
            describe(self, padding_mode="zeros"),
        ]
        return ", ".join(filter(None, parts))


class _ConvTransposeNd(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self.output_padding = repeated(output_padding, self._dimensions)

    def _padding_to_reach(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        count = self._dimensions
        if len(output_size) not in (count, input.ndim):
            raise ValueError(f"output_size needs {count} or {input.ndim} sizes, not {output_size}")
        extras = []
        for dim, size in enumerate(input.shape[-count:]):
            least = (size - 1) * self.stride[dim] - 2 * self.padding[dim] + self._reach(dim) + 1
            extras.append(output_size[dim - count] - least)
            if not 0 <= extras[-1] < self.stride[dim]:
                raise ValueError(f"an input of {input.shape} can't give the size {output_size}")
        return extras

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra: Sequence[int] = self.output_padding
        if output_size is not None:
            extra = self._padding_to_reach(input, output_size)
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[
            self._dimensions - 1
        ]
        geometry = (self.stride, self.padding, extra, self.groups, self.dilation)
        return convolve(input, self.weight, self.bias, *geometry)


class Conv1d(_ConvNd):
    _dimensions = 1


class Conv2d(_ConvNd):
    _dimensions = 2


class Conv3d(_ConvNd):
    _dimensions = 3


class ConvTranspose1d(_ConvTransposeNd):
    _dimensions = 1


class ConvTranspose2d(_ConvTransposeNd):
    _dimensions = 2


class ConvTranspose3d(_ConvTransposeNd):
    _dimensions = 3
