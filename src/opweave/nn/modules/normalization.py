"""Layers that normalize each sample by its own statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn import init
from opweave.nn.base.layers import REQUIRED, FunctionLayer, add_optional, describe, repeated
from opweave.nn.modules.module import Module


class Rescaling(Module):
    """A layer with an optional `weight` and `bias` that start out changing nothing."""

    def _add_affine(self, shape: Sequence[int], affine: bool, bias: bool, **placement: Any) -> None:
        add_optional(self, "weight", affine, *shape, **placement)
        add_optional(self, "bias", affine and bias, *shape, **placement)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if getattr(self, "bias", None) is not None:
            init.zeros_(self.bias)


class LayerNorm(Rescaling):
    """Zero mean and unit variance over the trailing dimensions."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = repeated(normalized_shape, 1)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._add_affine(
            self.normalized_shape, elementwise_affine, bias, device=device, dtype=dtype
        )
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = describe(self, "eps", "elementwise_affine")
        return f"{self.normalized_shape}, {options}, bias={self.bias is not None}"


class RMSNorm(Rescaling):
    """Unit mean square over the trailing dimensions."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shape = self.normalized_shape = repeated(normalized_shape, 1)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        add_optional(self, "weight", elementwise_affine, *shape, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {describe(self, 'eps', 'elementwise_affine')}"


class GroupNorm(Rescaling):
    """Zero mean and unit variance within groups of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_channels % num_groups:
            raise ValueError(f"num_channels ({num_channels}) must be divisible by {num_groups=}")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._add_affine([num_channels], affine, bias, device=device, dtype=dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        options = describe(self, "eps", "affine")
        return f"{self.num_groups}, {self.num_channels}, {options}, bias={self.bias is not None}"


class LocalResponseNorm(
    FunctionLayer, function=F.local_response_norm, size=REQUIRED, alpha=1e-4, beta=0.75, k=1.0
):
    """Damps each value by the squares of its neighbours across channels."""

    def extra_repr(self) -> str:
        return f"{self.size}, {describe(self, 'alpha', 'beta', 'k')}"
