"""The categorical distribution."""

import math
from typing import Any, ClassVar

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import broadcast_shapes
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.families import Weighted
from opweave.distributions.utils import (
    Sizes,
)

_WEIGHTS = ("probs", "logits", "_num_events")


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


class CategoricalVectors(Weighted):
    """About vectors that come of such choices. PyTorch keeps their weights in a `Categorical`."""

    _derived_fields: ClassVar[tuple[str, ...]] = ("_categorical",)

    @property
    def _categorical(self) -> Categorical:
        choice = object.__new__(Categorical)
        vars(choice).update(_weights_in(vars(self)))
        Distribution.__init__(choice, self._batch_shape, (), self._validate_args)
        return choice

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in _WEIGHTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = _weights_in(vars(state["_categorical"])) if "_categorical" in state else {}
        super().__setstate__(state | weights)


def _weights_in(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in fields.items() if name in _WEIGHTS}
