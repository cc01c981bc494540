"""Mixtures of distributions of one kind."""

from __future__ import annotations

from typing import Any

from opweave.core.geometry import broadcast_shapes
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.categorical import Categorical
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.utils import (
    Sizes,
)


class MixtureSameFamily(Distribution):
    """Draws from the component that is chosen along the last dimension of the components' batch."""

    _derived_fields = ("_event_ndims", "_num_component")
    mixture_distribution = property(lambda self: self._mixture_distribution)
    component_distribution = property(lambda self: self._component_distribution)
    _num_component = property(lambda self: self._mixture_distribution._num_events)
    _event_ndims = property(lambda self: len(self._event_shape))
    _axis = property(lambda self: -1 - self._event_ndims)

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        choice, components = mixture_distribution, component_distribution
        if not isinstance(choice, Categorical) or not isinstance(components, Distribution):
            raise ValueError(
                f"expected a Categorical and a Distribution, not {choice} and {components}"
            )
        batch = components.batch_shape
        pairs = zip(reversed(choice.batch_shape), reversed(batch[:-1]), strict=False)
        if batch[-1:] != (choice._num_events,) or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(f"weights of {choice.param_shape} do not fit components of {batch}")
        whole = broadcast_shapes(choice.batch_shape, batch[:-1])
        self._mixture_distribution = choice
        self._component_distribution = (
            components if whole == batch[:-1] else components.expand((*whole, batch[-1]))
        )
        super().__init__(whole, components.event_shape, validate_args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # opweave 0.1 saved the two without their underscores.
        parts = ("mixture_distribution", "component_distribution")
        super().__setstate__({f"_{k}" if k in parts else k: v for k, v in state.items()})

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

    def _average(self, values: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs
        spread = weights.reshape((*weights.shape, *[1] * len(self._event_shape)))
        return (spread * values).sum(self._axis)

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self.component_distribution.mean - self.mean.unsqueeze(self._axis)
        return self._average(self.component_distribution.variance + offsets.square())

    def _draw(self, sample_shape: Sizes) -> Tensor:
        chosen = self.mixture_distribution.expand(self._batch_shape).sample(sample_shape)
        indices = chosen.reshape((*chosen.shape, *[1] * -self._axis))
        indices = indices.expand((*chosen.shape, 1, *self._event_shape))
        candidates = self.component_distribution.sample(sample_shape)
        return candidates.gather(self._axis, indices).squeeze(self._axis)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(value.unsqueeze(self._axis))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        each = self.component_distribution.cdf(value.unsqueeze(self._axis))
        return (each * self.mixture_distribution.probs).sum(-1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.mixture_distribution}, {self.component_distribution})"
