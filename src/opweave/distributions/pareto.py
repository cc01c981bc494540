"""The Pareto distribution."""

import math

from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.exponential import Exponential
from opweave.distributions.transforms import AffineTransform, ExpTransform, Transform
from opweave.distributions.utils import Sizes, Value, draw_like


class Pareto(Distribution):
    """Values from `scale` up, whose tail falls as the power `-alpha`."""

    arg_constraints = {"alpha": constraints.positive, "scale": constraints.positive}
    has_rsample = True
    scale: Tensor
    alpha: Tensor
    _derived_fields = ("base_dist", "transforms")

    def __init__(self, scale: Value, alpha: Value, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, scale=scale, alpha=alpha)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    @property
    def base_dist(self) -> Exponential:
        return Exponential(self.alpha, self._validate_args)

    @property
    def transforms(self) -> list[Transform]:
        return [ExpTransform(), AffineTransform(0, self.scale)]

    @property
    def mean(self) -> Tensor:
        return (self.scale * self.alpha / (self.alpha - 1)).where(self.alpha > 1, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return (self.mean.square() / self.alpha / (self.alpha - 2)).where(self.alpha > 2, math.inf)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        wait = draw_like(self.scale, self._extended_shape(sample_shape)).exponential_()
        return self.scale * (wait / self.alpha).exp()

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return (self.alpha / value).log() + self.alpha * (self.scale / value).log()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return 1 - (self.scale / value) ** self.alpha

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (1 - value) ** (-1 / self.alpha)

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 + 1 / self.alpha
