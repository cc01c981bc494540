"""Layers that summarize windows of their input."""

from typing import Any, ClassVar

from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.base.layers import REQUIRED, FunctionLayer, describe, repeated
from opweave.nn.modules.module import Module

_WINDOW: dict[str, Any] = {"kernel_size": REQUIRED, "stride": None, "padding": 0}
_MAX: dict[str, Any] = _WINDOW | {"dilation": 1, "return_indices": False, "ceil_mode": False}
_AVERAGE: dict[str, Any] = _WINDOW | {"ceil_mode": False, "count_include_pad": True}
_LP: dict[str, Any] = {
    "norm_type": REQUIRED,
    "kernel_size": REQUIRED,
    "stride": None,
    "ceil_mode": False,
}


class _Sliding(FunctionLayer):
    """The stride defaults to the size of the window."""

    # If not 0, the window's options are kept as tuples of this length.
    _tuple_length: ClassVar[int] = 0
    _shown: ClassVar[tuple[str, ...]] = tuple(_WINDOW)

    @classmethod
    def _settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if arguments["stride"] is None:
            arguments["stride"] = arguments["kernel_size"]
        if cls._tuple_length:
            arguments |= {name: repeated(arguments[name], cls._tuple_length) for name in _WINDOW}
        return arguments

    def extra_repr(self) -> str:
        return describe(self, *self._shown)


class _MaxPoolNd(_Sliding):
    _shown = (*_WINDOW, "dilation", "ceil_mode")


class _AdaptiveMaxPoolNd(FunctionLayer):
    def extra_repr(self) -> str:
        return describe(self, "output_size")


class MaxPool1d(_MaxPoolNd, function=F.max_pool1d, **_MAX):
    """The maxima of sliding windows over signals."""


class MaxPool2d(_MaxPoolNd, function=F.max_pool2d, **_MAX):
    """The maxima of sliding windows over images."""


class MaxPool3d(_MaxPoolNd, function=F.max_pool3d, **_MAX):
    """The maxima of sliding windows over volumes."""


class AvgPool1d(_Sliding, function=F.avg_pool1d, **_AVERAGE):
    """The means of sliding windows over signals."""

    _tuple_length = 1


class AvgPool2d(_Sliding, function=F.avg_pool2d, **_AVERAGE, divisor_override=None):
    """The means of sliding windows over images."""


class AvgPool3d(_Sliding, function=F.avg_pool3d, **_AVERAGE, divisor_override=None):
    """The means of sliding windows over volumes."""


class LPPool1d(FunctionLayer, function=F.lp_pool1d, **_LP):
    """The norms of sliding windows over signals."""


class LPPool2d(FunctionLayer, function=F.lp_pool2d, **_LP):
    """The norms of sliding windows over images."""


class LPPool3d(FunctionLayer, function=F.lp_pool3d, **_LP):
    """The norms of sliding windows over volumes."""


class AdaptiveMaxPool1d(
    _AdaptiveMaxPoolNd, function=F.adaptive_max_pool1d, output_size=REQUIRED, return_indices=False
):
    """Shrinks signals to a fixed size by maxima."""


class AdaptiveMaxPool2d(
    _AdaptiveMaxPoolNd, function=F.adaptive_max_pool2d, output_size=REQUIRED, return_indices=False
):
    """Shrinks images to a fixed size by maxima."""


class AdaptiveMaxPool3d(
    _AdaptiveMaxPoolNd, function=F.adaptive_max_pool3d, output_size=REQUIRED, return_indices=False
):
    """Shrinks volumes to a fixed size by maxima."""


class AdaptiveAvgPool1d(FunctionLayer, function=F.adaptive_avg_pool1d, output_size=REQUIRED):
    """Shrinks signals to a fixed size by means."""


class AdaptiveAvgPool2d(FunctionLayer, function=F.adaptive_avg_pool2d, output_size=REQUIRED):
    """Shrinks images to a fixed size by means."""


class AdaptiveAvgPool3d(FunctionLayer, function=F.adaptive_avg_pool3d, output_size=REQUIRED):
    """Shrinks volumes to a fixed size by means."""


class _MaxUnpoolNd(Module):
    """Puts maxima back at their indices, among zeros."""

    _rank: ClassVar[int]

    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0) -> None:
        super().__init__()
        self.kernel_size = repeated(kernel_size, self._rank)
        self.stride = repeated(kernel_size if stride is None else stride, self._rank)
        self.padding = repeated(padding, self._rank)

    def forward(self, input: Tensor, indices: Tensor, output_size: Any = None) -> Any:
        unpool = getattr(F, f"max_unpool{self._rank}d")
        return unpool(input, indices, self.kernel_size, self.stride, self.padding, output_size)

    def extra_repr(self) -> str:
        return describe(self, *_WINDOW)


class _FractionalMaxPoolNd(Module):
    """The maxima of windows that are placed at random steps."""

    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        if (output_size is None) == (output_ratio is None):
            raise ValueError("exactly one of output_size and output_ratio must be given")
        self.kernel_size, self.return_indices = repeated(kernel_size, self._rank), return_indices
        self.output_size = None if output_size is None else repeated(output_size, self._rank)
        self.output_ratio = None if output_ratio is None else repeated(output_ratio, self._rank)
        if not all(0 < ratio < 1 for ratio in self.output_ratio or ()):
            raise ValueError(f"output_ratio must be between 0 and 1, not {output_ratio}")
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Tensor) -> Any:
        pool = getattr(F, f"fractional_max_pool{self._rank}d")
        sizes = (self.kernel_size, self.output_size, self.output_ratio)
        return pool(input, *sizes, self.return_indices, self._random_samples)


class MaxUnpool1d(_MaxUnpoolNd):
    _rank = 1


class MaxUnpool2d(_MaxUnpoolNd):
    _rank = 2


class MaxUnpool3d(_MaxUnpoolNd):
    _rank = 3


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    _rank = 3
