"""A continuous stand-in for the one-hot categorical distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.categorical import CategoricalVectors
from opweave.distributions.distribution import validated
from opweave.distributions.transformed_distribution import TransformedDistribution, of_base
from opweave.distributions.transforms import ExpTransform
from opweave.distributions.utils import (
    Sizes,
    Value,
    broadcast_all,
    clamp_probs,
    draw_like,
)


class ExpRelaxedCategorical(CategoricalVectors):
    """The log-softmax of the logits plus Gumbel noise, at `temperature`."""

    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        temperature: Value,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        shares = draw_like(self._param, self._extended_shape(sample_shape)).uniform_()
        noisy = self.logits - (-clamp_probs(shares).log()).log()
        return (noisy / self.temperature).log_softmax(-1)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        scores, temperature = broadcast_all(
            self.logits - value * self.temperature, self.temperature
        )
        count = self._num_events
        scale = math.lgamma(count) + (count - 1) * temperature[..., 0].log()
        return scale + scores.log_softmax(-1).sum(-1)


class RelaxedOneHotCategorical(TransformedDistribution):
    """Vectors of shares, which approach one-hot samples as `temperature` falls."""

    support = constraints.simplex
    temperature, probs, logits = map(of_base, ("temperature", "probs", "logits"))

    def __init__(
        self,
        temperature: Value,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = ExpRelaxedCategorical(temperature, probs, logits, validate_args)
        super().__init__(base, ExpTransform(), validate_args)
