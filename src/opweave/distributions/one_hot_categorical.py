"""Categorical distributions whose samples are one-hot vectors."""

from __future__ import annotations

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.categorical import CategoricalVectors
from opweave.distributions.distribution import validated
from opweave.distributions.utils import (
    Sizes,
)


class OneHotCategorical(CategoricalVectors):
    """A vector of zeros with a one at the chosen entry."""

    support = constraints.one_hot
    has_enumerate_support = True

    def _encode(self, indices: Tensor) -> Tensor:
        return aten.one_hot(indices, self._num_events).to(self._param.dtype)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._encode(self.probs.argmax(-1))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _draw(self, sample_shape: Sizes) -> Tensor:
        return self._encode(self._draw_indices(sample_shape))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits.where(self._encode(value.argmax(-1)) == 1, 0).sum(-1)

    def entropy(self) -> Tensor:
        return self._choice_entropy()

    def _outcomes(self) -> Tensor:
        return self._encode(aten.arange(self._num_events, device=self._param.device))


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """Its samples pass gradients back as if they were `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())
