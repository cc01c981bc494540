"""The Dirichlet distribution."""

from __future__ import annotations

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.utils import (
    Sizes,
    log_beta,
)


class Dirichlet(Distribution):
    """Vectors of shares, which stay the closer to their mean the larger `concentration` is."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not concentration.ndim:
            raise ValueError("`concentration` must have a dimension")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def _total(self) -> Tensor:
        return self.concentration.sum(-1, keepdim=True)

    @property
    def _mean_log(self) -> Tensor:
        return self.concentration.digamma() - self._total.digamma()

    @property
    def mean(self) -> Tensor:
        return self.concentration / self._total

    @property
    def mode(self) -> Tensor:
        excess = (self.concentration - 1).clamp(min=0)
        # With no concentration up to 1, the density peaks in the corners.
        corner = aten.one_hot(self.concentration.argmax(-1), self._event_shape[0])
        excess = excess.where((self.concentration >= 1).any(-1, keepdim=True), corner)
        return excess / excess.sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self._total + 1)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return aten._sample_dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(value).sum(-1) - log_beta(self.concentration)

    def entropy(self) -> Tensor:
        return log_beta(self.concentration) - ((self.concentration - 1) * self._mean_log).sum(-1)
