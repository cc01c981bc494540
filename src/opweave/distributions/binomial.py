"""The binomial distribution."""

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import validated
from opweave.distributions.families import Trials
from opweave.distributions.utils import (
    Sizes,
    Value,
    log_choose,
    times_log,
)


class Binomial(Trials):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **Trials.arg_constraints}
    has_enumerate_support = True
    total_count: Tensor

    def __init__(
        self,
        total_count: Value = 1,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._set_trials(probs, logits, validate_args, total_count=total_count)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return (self.mean + self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def _draw(self, sample_shape: Sizes) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return aten.binomial(self.total_count.expand(shape), self.probs.expand(shape))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        orders = log_choose(self.total_count, value.to(self.total_count.dtype))
        return orders + self._log_chance(value, self.total_count - value)

    def entropy(self) -> Tensor:
        logs = self.log_prob(self.enumerate_support(expand=False))
        return -times_log(logs.exp(), logs).sum(0)

    def _outcomes(self) -> Tensor:
        counts = self.total_count
        if counts.min() != counts.max():
            raise NotImplementedError("the outcomes can't be listed where total_count varies")
        return aten.arange(int(counts.max()) + 1, dtype=counts.dtype, device=counts.device)
