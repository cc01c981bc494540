"""The categorical distribution."""

from __future__ import annotations

import math

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import broadcast_shapes
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import validated
from opweave.distributions.families import Weighted
from opweave.distributions.utils import (
    Sizes,
)


class Categorical(Weighted):
    """An index into the last dimension of `probs` or `logits`."""

    has_enumerate_support = True
    _has_vector_events = False

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self._batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def _draw(self, sample_shape: Sizes) -> Tensor:
        return self._draw_indices(sample_shape)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        shape = broadcast_shapes(value._shape, self._batch_shape)
        indices = value.long().expand(shape).unsqueeze(-1)
        return self.logits.expand((*shape, self._num_events)).gather(-1, indices).squeeze(-1)

    def entropy(self) -> Tensor:
        return self._choice_entropy()

    def _outcomes(self) -> Tensor:
        return aten.arange(self._num_events, device=self._param.device)
