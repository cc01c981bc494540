"""The Cauchy distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.distributions.families import LocationScale
from opweave.distributions.utils import (
    Sizes,
)


class Cauchy(LocationScale):
    """The ratio of two normal variables, whose tails are too heavy for it to have a mean."""

    _standard_mean = math.nan
    _standard_variance = math.inf
    _standard_entropy = math.log(4 * math.pi)

    def _standard_draw(self, sample_shape: Sizes, memory: Tensor) -> Tensor:
        return memory.cauchy_()

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -z.square().log1p() - math.log(math.pi)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return z.atan() / math.pi + 0.5

    def _standard_icdf(self, share: Tensor) -> Tensor:
        return ((share - 0.5) * math.pi).tan()
