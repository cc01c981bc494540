"""The ways of parameterising that several distributions share."""

import math
from typing import Any, ClassVar

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Size
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.utils import (
    Sizes,
    Value,
    draw_like,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
    times_log,
)


class LocationScale(Distribution):
    """`loc + scale * z`. A subclass describes the standard variable `z`."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support: Any = constraints.real
    has_rsample = True
    loc: Tensor
    scale: Tensor
    _standard_mean: Any = 0.0
    _standard_variance: Any
    _standard_entropy: Any

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, loc=loc, scale=scale)

    def _standard_draw(self, sample_shape: Sizes, memory: Tensor) -> Tensor:
        self._lacks("rsample")

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        self._lacks("log_prob")

    def _standard_cdf(self, z: Tensor) -> Tensor:
        self._lacks("cdf")

    def _standard_icdf(self, share: Tensor) -> Tensor:
        self._lacks("icdf")

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self._standard_mean

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self._standard_variance

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        memory = draw_like(self.loc, self._extended_shape(sample_shape))
        return self.loc + self.scale * self._standard_draw(sample_shape, memory)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self._standard_log_prob((value - self.loc) / self.scale) - self.scale.log()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return self._standard_cdf((value - self.loc) / self.scale)

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._standard_icdf(value)

    def entropy(self) -> Tensor:
        return self.scale.log() + self._standard_entropy


class _Chances(Distribution):
    """Given by either `probs` or `logits`. The other is computed when it is asked for."""

    _is_binary: ClassVar[bool]
    _derived_fields: ClassVar[tuple[str, ...]] = ("_param",)

    def _choose(self, probs: Any, logits: Any) -> Any:
        if (probs is None) == (logits is None):
            raise ValueError("give either `probs` or `logits`, and not both")
        return probs if logits is None else logits

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, self._is_binary)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, self._is_binary)

    @property
    def _param(self) -> Tensor:
        """The one that was given, and so was set first."""
        return next(each for name, each in vars(self).items() if name in ("probs", "logits"))

    @property
    def param_shape(self) -> Size:
        return self._param.shape


class Trials(_Chances):
    """About trials that each succeed with one probability."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}
    _is_binary = True

    def __init__(
        self,
        probs: Value | None = None,
        logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._set_trials(probs, logits, validate_args)

    def _set_trials(self, probs: Any, logits: Any, validate_args: bool | None, **more: Any) -> None:
        chance = self._choose(probs, logits)
        if isinstance(chance, Tensor):
            more = {n: x.to(chance.dtype) if isinstance(x, Tensor) else x for n, x in more.items()}
        given = "probs" if logits is None else "logits"
        self._set_parameters(validate_args, **more, **{given: chance})

    def _log_chance(self, successes: Any, failures: Any) -> Tensor:
        """Of one particular sequence of trials."""
        won, lost = aten.log_sigmoid(self.logits), aten.log_sigmoid(-self.logits)
        return times_log(successes, won) + times_log(failures, lost)


class Weighted(_Chances):
    """About a choice among the last dimension's entries, whose weights it normalises."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _is_binary = False
    _has_vector_events: ClassVar[bool] = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        weights = self._choose(probs, logits)
        if not isinstance(weights, Tensor) or not weights.ndim:
            raise ValueError(f"the weights must be a tensor with a dimension, not {weights!r}")
        if logits is None:
            self.probs = weights / weights.sum(-1, keepdim=True)
        else:
            self.logits = weights - weights.logsumexp(-1, keepdim=True)
        self._num_events = weights.shape[-1]
        event_shape = weights.shape[-1:] if self._has_vector_events else ()
        super().__init__(weights.shape[:-1], event_shape, validate_args)

    def _draw_indices(self, sample_shape: Sizes) -> Tensor:
        rows = self.probs.reshape(-1, self._num_events)
        chosen = rows.multinomial(math.prod(sample_shape), True)
        return chosen.t().reshape((*sample_shape, *self._batch_shape))

    def _choice_entropy(self) -> Tensor:
        return -times_log(self.probs, self.logits).sum(-1)
