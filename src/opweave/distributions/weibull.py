"""The Weibull distribution."""

from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.exponential import Exponential
from opweave.distributions.transforms import AffineTransform, PowerTransform, Transform
from opweave.distributions.utils import EULER, Sizes, Value, draw_like


class Weibull(Distribution):
    """`scale` times an exponential variable to the power of `1 / concentration`."""

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive
    has_rsample = True
    scale: Tensor
    concentration: Tensor
    _derived_fields = ("base_dist", "concentration_reciprocal", "transforms")

    def __init__(
        self, scale: Value, concentration: Value, validate_args: bool | None = None
    ) -> None:
        self._set_parameters(validate_args, scale=scale, concentration=concentration)

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    def _of_exponential(self, wait: Tensor) -> Tensor:
        return self.scale * wait**self.concentration_reciprocal

    @property
    def concentration_reciprocal(self) -> Tensor:
        return 1 / self.concentration

    @property
    def base_dist(self) -> Exponential:
        return Exponential(self.scale.new_ones(self._batch_shape), self._validate_args)

    @property
    def transforms(self) -> list[Transform]:
        return [PowerTransform(self.concentration_reciprocal), AffineTransform(0, self.scale)]

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        return self._of_exponential((1 - 1 / self.concentration).clamp(min=0))

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean.square()

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        memory = draw_like(self.scale, self._extended_shape(sample_shape))
        return self._of_exponential(memory.exponential_())

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        z, power = value / self.scale, self.concentration
        return (power / self.scale).log() + (power - 1).xlogy(z) - z**power

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return -(-((value / self.scale) ** self.concentration)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self._of_exponential(-(-value).log1p())

    def entropy(self) -> Tensor:
        return 1 + EULER * (1 - 1 / self.concentration) + (self.scale / self.concentration).log()
