"""The beta distribution."""

from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.dirichlet import Dirichlet
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.utils import (
    Sizes,
    Value,
    broadcast_all,
)


class Beta(Distribution):
    """The first of two shares that have a Dirichlet distribution."""

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }
    support = constraints.unit_interval
    has_rsample = True
    concentration1 = property(lambda self: self._dirichlet.concentration[..., 0])
    concentration0 = property(lambda self: self._dirichlet.concentration[..., 1])

    def __init__(
        self, concentration1: Value, concentration0: Value, validate_args: bool | None = None
    ) -> None:
        shares = aten.stack(broadcast_all(concentration1, concentration0), -1)
        self._dirichlet = Dirichlet(shares, False)
        super().__init__(self._dirichlet.batch_shape, (), validate_args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_shares" in state:  # from opweave 0.1
            self._dirichlet = vars(self).pop("_shares")

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(aten.stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()
