"""Activation layers. Each applies its namesake in `nn.functional`."""

from __future__ import annotations

from typing import Any

from opweave.core.portable import defaults
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn import init as initialize
from opweave.nn.base.layers import REQUIRED, FunctionLayer, describe, new_parameter
from opweave.nn.modules.attention import MultiheadAttention as MultiheadAttention
from opweave.nn.modules.module import Module


class ReLU(FunctionLayer, function=F.relu, inplace=False): ...


class SiLU(FunctionLayer, function=F.silu, inplace=False): ...


class Mish(FunctionLayer, function=F.mish, inplace=False): ...


class SELU(FunctionLayer, function=F.selu, inplace=False): ...


class Hardsigmoid(FunctionLayer, function=F.hardsigmoid, inplace=False): ...


class Hardswish(FunctionLayer, function=F.hardswish, inplace=False): ...


class ELU(FunctionLayer, function=F.elu, alpha=1.0, inplace=False): ...


class CELU(FunctionLayer, function=F.celu, alpha=1.0, inplace=False): ...


class LeakyReLU(FunctionLayer, function=F.leaky_relu, negative_slope=0.01, inplace=False): ...


class Hardtanh(FunctionLayer, function=F.hardtanh, min_val=-1.0, max_val=1.0, inplace=False): ...


class Threshold(
    FunctionLayer, function=F.threshold, threshold=REQUIRED, value=REQUIRED, inplace=False
): ...


class GELU(FunctionLayer, function=F.gelu, approximate="none"): ...


class GLU(FunctionLayer, function=F.glu, dim=-1): ...


class _Shrink(FunctionLayer):
    def extra_repr(self) -> str:
        return str(self.lambd)


class Hardshrink(_Shrink, function=F.hardshrink, lambd=0.5): ...


class Softshrink(_Shrink, function=F.softshrink, lambd=0.5): ...


class Softplus(FunctionLayer, function=F.softplus, beta=1.0, threshold=20.0): ...


class Sigmoid(FunctionLayer, function=F.sigmoid): ...


class LogSigmoid(FunctionLayer, function=F.logsigmoid): ...


class Tanh(FunctionLayer, function=F.tanh): ...


class Tanhshrink(FunctionLayer, function=F.tanhshrink): ...


class Softsign(FunctionLayer, function=F.softsign): ...


class Softmax(FunctionLayer, function=F.softmax, dim=None): ...


class Softmin(FunctionLayer, function=F.softmin, dim=None): ...


class LogSoftmax(FunctionLayer, function=F.log_softmax, dim=None): ...


class RReLU(FunctionLayer, function=F.rrelu, lower=1 / 8, upper=1 / 3, inplace=False):
    _further_names = ("training",)


class ReLU6(Hardtanh):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)

    def extra_repr(self) -> str:
        return describe(self, inplace=False)


class Softmax2d(Module):
    """Softmax over the channels of `([N,] C, H, W)`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ValueError(f"Softmax2d: expected input to be 3D or 4D, got {input.ndim}D")
        return F.softmax(input, -3)


class PReLU(Module):
    """A leaky ReLU that learns its slope, or one slope for each channel."""

    _later_fields = defaults(init=0.25)

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter(num_parameters, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return describe(self, "num_parameters")
