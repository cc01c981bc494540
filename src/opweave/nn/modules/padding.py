"""Layers that pad the last one, two or three dimensions."""

from collections.abc import Sequence
from typing import Any, ClassVar

from opweave.core.portable import defaults
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.base.layers import describe, repeated
from opweave.nn.modules.module import Module


class _PadNd(Module):
    _dimensions: ClassVar[int]
    _mode: ClassVar[str]
    value: Any = None

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        self.padding = repeated(padding, 2 * self._dimensions)

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    _mode = "constant"

    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return describe(self, "padding", "value")


class _ZeroPadNd(_ConstantPadNd):
    _later_fields = defaults(value=0.0)

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__(padding, 0.0)

    extra_repr = _PadNd.extra_repr


class ConstantPad1d(_ConstantPadNd):
    _dimensions = 1


class ConstantPad2d(_ConstantPadNd):
    _dimensions = 2


class ConstantPad3d(_ConstantPadNd):
    _dimensions = 3


class ZeroPad1d(_ZeroPadNd, ConstantPad1d): ...


class ZeroPad2d(_ZeroPadNd, ConstantPad2d): ...


class ZeroPad3d(_ZeroPadNd, ConstantPad3d): ...


class ReflectionPad1d(_PadNd):
    _dimensions, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    _dimensions, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    _dimensions, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    _dimensions, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    _dimensions, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    _dimensions, _mode = 3, "replicate"


class CircularPad1d(_PadNd):
    _dimensions, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    _dimensions, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    _dimensions, _mode = 3, "circular"
