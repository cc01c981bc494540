"""The multinomial distribution."""

from __future__ import annotations

import math

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.binomial import Binomial
from opweave.distributions.categorical import CategoricalVectors
from opweave.distributions.distribution import validated
from opweave.distributions.utils import (
    Sizes,
    times_log,
)


class Multinomial(CategoricalVectors):
    """How often each entry is chosen in `total_count` draws."""

    _derived_fields = ("_categorical", "_binomial")

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError(f"total_count must be one int, not {total_count!r}")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    @property
    def _binomial(self) -> Binomial:
        return Binomial(self.total_count, self.probs, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def _draw(self, sample_shape: Sizes) -> Tensor:
        chosen = self._draw_indices((self.total_count, *sample_shape)).movedim(0, -1)
        counts = chosen.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, chosen, aten.ones_like(chosen)).to(self._param.dtype)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        counts = value.to(self._param.dtype)
        terms = times_log(counts, self.logits) - (counts + 1).lgamma()
        return (counts.sum(-1) + 1).lgamma() + terms.sum(-1)

    def entropy(self) -> Tensor:
        each = self._binomial
        counts = each.enumerate_support(expand=False)
        repeats = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return (
            self.total_count * self._choice_entropy() + repeats - math.lgamma(self.total_count + 1)
        )
