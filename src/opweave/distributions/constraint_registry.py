"""Transforms from unconstrained numbers onto a constraint's set."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opweave.core.tensor import Tensor
from opweave.distributions import constraints, transforms
from opweave.distributions.transforms import AffineTransform, ComposeTransform, Transform
from opweave.distributions.utils import (
    Value,
)

Factory = Callable[[Any], Transform]


class ConstraintRegistry:
    """Called with a constraint, it gives the transform that is registered for its class."""

    def __init__(self) -> None:
        self._factories: dict[type, Factory] = {}

    def register(self, constraint: Any, factory: Factory | None = None) -> Any:
        """Set how to make the transform from such a constraint. It also serves as a decorator."""
        kind = constraint if isinstance(constraint, type) else type(constraint)
        if not issubclass(kind, constraints.Constraint):
            raise TypeError(f"expected a Constraint or a class of them, not {constraint!r}")
        if factory is None:
            return functools.partial(self.register, kind)
        self._factories[kind] = factory
        return factory

    def __call__(self, constraint: constraints.Constraint) -> Transform:
        if type(constraint) not in self._factories:
            raise NotImplementedError(f"no transform is registered for {constraint}")
        return self._factories[type(constraint)](constraint)


def _beyond(bound: Value, direction: int) -> Transform:
    return ComposeTransform([transforms.ExpTransform(), AffineTransform(bound, direction)])


def _between(interval: Any) -> Transform:
    low, high = interval.lower_bound, interval.upper_bound
    squash = transforms.SigmoidTransform()
    if not isinstance(high - low, Tensor) and (low, high) == (0, 1):
        return squash
    return ComposeTransform([squash, AffineTransform(low, high - low)])


def _with_common_sets(onto_simplex: type[Transform]) -> ConstraintRegistry:
    registry = ConstraintRegistry()
    registry._factories = {
        type(constraints.real): lambda _: transforms.identity_transform,
        type(constraints.simplex): lambda _: onto_simplex(),
        constraints.greater_than: lambda each: _beyond(each.lower_bound, 1),
        constraints.greater_than_eq: lambda each: _beyond(each.lower_bound, 1),
        constraints.less_than: lambda each: _beyond(each.upper_bound, -1),
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        type(constraints.corr_cholesky): lambda _: transforms.CorrCholeskyTransform(),
        constraints.cat: lambda each: transforms.CatTransform(
            [*map(registry, each.cseq)], each.dim, each.lengths
        ),
        constraints.stack: lambda each: transforms.StackTransform(
            [*map(registry, each.cseq)], each.dim
        ),
        constraints.independent: lambda each: transforms.IndependentTransform(
            registry(each.base_constraint), each.reinterpreted_batch_ndims
        ),
    }
    return registry


# One to one, with a Jacobian.
biject_to = _with_common_sets(transforms.StickBreakingTransform)
# Not always one to one, but cheaper and better suited to optimisation.
transform_to = _with_common_sets(transforms.SoftmaxTransform)
transform_to.register(constraints.lower_cholesky, lambda _: transforms.LowerCholeskyTransform())
for _matrices in (constraints.positive_definite, constraints.positive_semidefinite):
    transform_to.register(_matrices, lambda _: transforms.PositiveDefiniteTransform())
