"""The log-normal distribution."""

from __future__ import annotations

from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.normal import Normal
from opweave.distributions.transformed_distribution import TransformedDistribution, of_base
from opweave.distributions.transforms import ExpTransform
from opweave.distributions.utils import (
    Value,
)


class LogNormal(TransformedDistribution):
    """The exponential of a normal variable with mean `loc` and standard deviation `scale`."""

    arg_constraints = Normal.arg_constraints
    support = constraints.positive
    loc, scale = of_base("loc"), of_base("scale")

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, False), ExpTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.base_dist.variance / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.base_dist.variance).exp()

    @property
    def variance(self) -> Tensor:
        return self.mean.square() * self.base_dist.variance.expm1()

    def entropy(self) -> Tensor:
        return self.loc + self.base_dist.entropy()
