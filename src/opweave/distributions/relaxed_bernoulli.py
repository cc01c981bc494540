"""A continuous stand-in for the Bernoulli distribution."""

from __future__ import annotations

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import validated
from opweave.distributions.families import Trials
from opweave.distributions.transformed_distribution import TransformedDistribution, of_base
from opweave.distributions.transforms import SigmoidTransform
from opweave.distributions.utils import (
    Sizes,
    Value,
    broadcast_all,
    draw_like,
    probs_to_logits,
)


class LogitRelaxedBernoulli(Trials):
    """The logits plus logistic noise, divided by `temperature`."""

    support = constraints.real
    has_rsample = True

    def __init__(
        self,
        temperature: Value,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        shares = draw_like(self._param, self._extended_shape(sample_shape)).uniform_()
        return (self.logits + probs_to_logits(shares, is_binary=True)) / self.temperature

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        noise, temperature = broadcast_all(value * self.temperature - self.logits, self.temperature)
        return temperature.log() + 2 * aten.log_sigmoid(noise) - noise


class RelaxedBernoulli(TransformedDistribution):
    """Values between 0 and 1, which approach Bernoulli samples as `temperature` falls."""

    support = constraints.unit_interval
    temperature, probs, logits = map(of_base, ("temperature", "probs", "logits"))

    def __init__(
        self,
        temperature: Value,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)
