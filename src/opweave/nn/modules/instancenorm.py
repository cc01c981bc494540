"""Layers that normalize each channel of each sample by its own statistics."""

from __future__ import annotations

from typing import Any

from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.modules.batchnorm import _NormBase


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        options = (eps, momentum, affine, track_running_stats)
        super().__init__(num_features, *options, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_batch = input.ndim == self._input_ranks[-1]
        batch = input if is_batch else input.unsqueeze(0)
        if self.affine and batch.size(1) != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, but got {batch.size(1)}")
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        from_input = self.training or not self.track_running_stats
        out = F.instance_norm(batch, *tensors, from_input, self.momentum or 0.0, self.eps)
        return out if is_batch else out.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    _input_ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _input_ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _input_ranks = (4, 5)
