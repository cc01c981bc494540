"""Functions of random variables, as distributions."""

import math
from typing import Any, ClassVar

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.families import LocationScale
from opweave.distributions.independent import Independent
from opweave.distributions.transforms import AbsTransform, ComposeTransform, Transform
from opweave.distributions.utils import (
    Sizes,
    Value,
    sum_last,
)


def of_base(name: str) -> Any:
    """A property that shows a parameter of the base distribution."""
    return property(lambda self: getattr(self.base_dist, name))


class TransformedDistribution(Distribution):
    """The samples of a base distribution, passed through `transforms` in order."""

    has_rsample = of_base("has_rsample")

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        listed = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(listed, list) or not all(isinstance(x, Transform) for x in listed):
            raise ValueError(f"expected a Transform or a list of them, not {transforms!r}")
        self.transforms = listed
        base, chain = base_distribution, ComposeTransform(listed)
        before, taken = base._extended_shape(), chain.domain.event_dim
        if len(before) < taken:
            raise ValueError(f"the transforms take {taken} dimensions, but samples are {before}")
        # Transforms with batched parameters need as many independent samples.
        after = chain.forward_shape(before)
        needed = chain.inverse_shape(after)
        if tuple(needed) != before:
            base = base.expand(needed[: len(needed) - len(base.event_shape)])
        if taken > len(base.event_shape):
            base = Independent(base, taken - len(base.event_shape))
        self.base_dist = base
        rank = len(base.batch_shape)
        super().__init__(after[:rank], after[rank:], validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        last = self.transforms[-1].codomain if self.transforms else self.base_dist.support
        extra = len(self._event_shape) - last.event_dim
        return constraints.independent(last, extra) if extra > 0 else last

    @property
    def _chain(self) -> ComposeTransform:
        return ComposeTransform(self.transforms)

    def _draw(self, sample_shape: Sizes) -> Tensor:
        return self._chain(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        return self._chain(self.base_dist.rsample(sample_shape))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        chain, stages = self._chain, [value]
        for transform in reversed(self.transforms):
            stages.insert(0, transform.inv(stages[0]))
        extra = len(self.base_dist.event_shape) - chain.domain.event_dim
        stretch = sum_last(chain._log_stretch(stages), extra) if self.transforms else 0
        return self.base_dist.log_prob(stages[0]) - stretch

    def _oriented(self, share: Tensor) -> Tensor:
        """A falling transform swaps the two tails."""
        sign = self._chain.sign
        return share * sign + (1 - sign) / 2

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(self._chain.inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return self._chain(self.base_dist.icdf(self._oriented(value)))


class Folded(TransformedDistribution):
    """The magnitude of a variable that is symmetric around 0."""

    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    scale = of_base("scale")
    _unfolded: ClassVar[type[LocationScale]]

    def __init__(self, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(self._unfolded(0, scale, False), AbsTransform(), validate_args)

    @property
    def mode(self) -> Tensor:
        return aten.zeros_like(self.scale)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return (self.base_dist.log_prob(value) + math.log(2)).where(value >= 0, -math.inf)

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(value) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((1 + value) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)
