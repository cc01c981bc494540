"""The beta distribution."""

from __future__ import annotations

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.dirichlet import Dirichlet
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.utils import (
    Sizes,
    Value,
)


class Beta(Distribution):
    """The first of two shares that have a Dirichlet distribution."""

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }
    support = constraints.unit_interval
    has_rsample = True
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Value, concentration0: Value, validate_args: bool | None = None
    ) -> None:
        self._set_parameters(
            validate_args, concentration1=concentration1, concentration0=concentration0
        )
        self._shares = Dirichlet(aten.stack([self.concentration1, self.concentration0], -1), False)

    @property
    def mean(self) -> Tensor:
        return self._shares.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._shares.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._shares.variance[..., 0]

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self._shares.rsample(sample_shape)[..., 0]

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self._shares.log_prob(aten.stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._shares.entropy()
