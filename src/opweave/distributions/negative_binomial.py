"""The negative binomial distribution."""

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import validated
from opweave.distributions.families import Trials
from opweave.distributions.gamma import Gamma
from opweave.distributions.utils import (
    Sizes,
    Value,
)


class NegativeBinomial(Trials):
    """The number of successes before `total_count` failures."""

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer
    total_count: Tensor

    def __init__(
        self,
        total_count: Value,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._set_trials(probs, logits, validate_args, total_count=total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1).clamp(min=0) * self.logits.exp()).floor()

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 + self.logits.exp())

    def _draw(self, sample_shape: Sizes) -> Tensor:
        rates = Gamma(self.total_count, (-self.logits).exp(), False)
        return aten.poisson(rates.sample(sample_shape))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        # No failures and no successes come in one order, where the formula has a pole.
        failures = self.total_count.where(self.total_count + value != 0, 1)
        orders = (
            (failures + value).lgamma()
            - failures.lgamma()
            - (value + 1).to(failures.dtype).lgamma()
        )
        return orders + self._log_chance(value, self.total_count)
