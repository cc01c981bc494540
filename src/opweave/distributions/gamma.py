"""The gamma distribution."""

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.utils import (
    Sizes,
    Value,
)
from opweave.operators.creation import as_tensor


class Gamma(Distribution):
    """The wait for `concentration` events that happen `rate` times in a unit of time."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    concentration: Tensor
    rate: Tensor

    def __init__(
        self, concentration: Value, rate: Value, validate_args: bool | None = None
    ) -> None:
        self._set_parameters(validate_args, concentration=concentration, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return (self.concentration - 1).clamp(min=0) / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        drawn = aten._standard_gamma(self.concentration.expand(self._extended_shape(sample_shape)))
        return (drawn / self.rate).clamp(min=finfo(drawn.dtype).tiny)

    def log_prob(self, value: Value) -> Tensor:
        wait = as_tensor(value, dtype=self.rate.dtype, device=self.rate.device)
        if self._validate_args:
            self._validate_sample(wait)
        shape = self.concentration
        return shape * self.rate.log() + (shape - 1).xlogy(wait) - self.rate * wait - shape.lgamma()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return self.concentration.igamma(value * self.rate)

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape + shape.lgamma() - (shape - 1) * shape.digamma() - self.rate.log()
