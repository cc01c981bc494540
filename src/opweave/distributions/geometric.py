"""The geometric distribution."""

from __future__ import annotations

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.distributions import constraints
from opweave.distributions.distribution import validated
from opweave.distributions.families import Trials
from opweave.distributions.utils import (
    Sizes,
    Value,
    draw_like,
)


class Geometric(Trials):
    """The number of failures before the first success."""

    _derived_fields = ()
    support = constraints.nonnegative_integer

    def __init__(
        self,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._require(constraints.positive, self.probs, "parameter probs")

    @property
    def mean(self) -> Tensor:
        return (1 - self.probs) / self.probs

    @property
    def mode(self) -> Tensor:
        return aten.zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def _draw(self, sample_shape: Sizes) -> Tensor:
        memory = draw_like(self.probs, self._extended_shape(sample_shape))
        return (memory.uniform_(finfo(memory.dtype).tiny, 1).log() / (-self.probs).log1p()).floor()

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return aten.special_xlog1py(value, -self.probs) + self.probs.log()

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs) / self.probs
