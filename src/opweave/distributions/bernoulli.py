"""The Bernoulli distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import validated
from opweave.distributions.families import Trials
from opweave.distributions.utils import (
    Sizes,
)


class Bernoulli(Trials):
    """1 with the probability `probs`, and otherwise 0."""

    support = constraints.boolean
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self.probs.detach().round().where(self.probs != 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _draw(self, sample_shape: Sizes) -> Tensor:
        return self.probs.expand(self._extended_shape(sample_shape)).bernoulli()

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(value, 1 - value)

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs)

    def _outcomes(self) -> Tensor:
        return self._param.new_tensor([0, 1])
