"""The normal distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.distributions.families import LocationScale
from opweave.distributions.utils import (
    Sizes,
)

LOG_SQRT_TAU = math.log(math.tau) / 2


class Normal(LocationScale):
    """The bell curve with mean `loc` and standard deviation `scale`."""

    _standard_variance = 1.0
    _standard_entropy = LOG_SQRT_TAU + 0.5

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _standard_draw(self, sample_shape: Sizes, memory: Tensor) -> Tensor:
        return memory.normal_()

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -0.5 * z.square() - LOG_SQRT_TAU

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return (z * -math.sqrt(0.5)).erfc() / 2

    def _standard_icdf(self, share: Tensor) -> Tensor:
        return (2 * share - 1).erfinv() * math.sqrt(2)
