"""The half-normal distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.distributions.normal import Normal
from opweave.distributions.transformed_distribution import Folded


class HalfNormal(Folded):
    """The magnitude of a normal variable with mean 0."""

    _unfolded = Normal

    @property
    def mean(self) -> Tensor:
        return math.sqrt(2 / math.pi) * self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square() - self.mean.square()
