"""Layers that take or give quantized tensors."""

from __future__ import annotations

from typing import Any

from opweave.core.dispatch.namespaces import aten, ops
from opweave.core.tensor import Tensor
from opweave.nn.modules import activation
from opweave.nn.modules.module import Module
from opweave.operators.creation import tensor


def _keep_parameters(module: Module, scale: Any, zero_point: Any, device: Any, dtype: Any) -> None:
    module.register_buffer("scale", tensor(scale, device=device, dtype=dtype))
    module.register_buffer("zero_point", tensor(zero_point, device=device))


class Quantize(Module):
    """Turns float32 into the quantized `dtype`."""

    def __init__(
        self, scale: float, zero_point: int, dtype: Any, factory_kwargs: Any = None
    ) -> None:
        super().__init__()
        placement = {"device": None, "dtype": None, **(factory_kwargs or {})}
        _keep_parameters(self, [float(scale)], [int(zero_point)], **placement)
        self.dtype = dtype

    def forward(self, X: Tensor) -> Any:
        return aten.quantize_per_tensor(X, float(self.scale), int(self.zero_point), self.dtype)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, zero_point={self.zero_point}, dtype={self.dtype}"


class DeQuantize(Module):
    """Turns a quantized tensor into float32."""

    def forward(self, Xq: Tensor) -> Any:
        return aten.dequantize(Xq)


class Hardswish(activation.Hardswish):
    """Hardswish of a quantized tensor. The result has `scale` and `zero_point`."""

    def __init__(
        self, scale: float, zero_point: int, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        _keep_parameters(self, float(scale), int(zero_point), device, dtype)

    def _get_name(self) -> str:
        return "QuantizedHardswish"

    def forward(self, input: Tensor) -> Any:
        return ops.quantized.hardswish(input, float(self.scale), int(self.zero_point))
