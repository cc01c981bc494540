"""The inverse gamma distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.gamma import Gamma
from opweave.distributions.transformed_distribution import TransformedDistribution, of_base
from opweave.distributions.transforms import PowerTransform
from opweave.distributions.utils import Value


class InverseGamma(TransformedDistribution):
    """The reciprocal of a gamma variable."""

    arg_constraints = Gamma.arg_constraints
    support = constraints.positive
    concentration, rate = of_base("concentration"), of_base("rate")

    def __init__(
        self, concentration: Value, rate: Value, validate_args: bool | None = None
    ) -> None:
        base = Gamma(concentration, rate, False)
        super().__init__(base, PowerTransform(base.rate.new_full((), -1)), validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.rate / (self.concentration - 1)).where(self.concentration > 1, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        shape = self.concentration
        return (self.mean.square() / (shape - 2)).where(shape > 2, math.inf)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + 2 * (self.rate.log() - self.concentration.digamma())
