"""The base of all distributions."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

from opweave.autograd import no_grad
from opweave.core.geometry import Size
from opweave.core.portable import Portable
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.utils import (
    Sizes,
    broadcast_all,
    lazy_property,
)


def validated(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """Check the argument against the support first, unless validation is off."""

    @functools.wraps(method)
    def checked(self: Distribution, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return method(self, value)

    return checked


class Distribution(Portable):
    """A batch of distributions. A sample has the shape `sample_shape + batch_shape + event_shape`.

    A subclass names its parameters in `arg_constraints`, which validation, `expand` and `repr` use.
    """

    has_rsample: Any = False
    has_enumerate_support: Any = False
    arg_constraints: Any = {}
    support: Any = None
    _validate_args = __debug__

    def __init__(
        self, batch_shape: Sizes = (), event_shape: Sizes = (), validate_args: bool | None = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name, constraint in self.arg_constraints.items():
                is_pending = name not in vars(self) and isinstance(
                    getattr(type(self), name, None), lazy_property
                )
                if not is_pending and not constraints.is_dependent(constraint):
                    self._require(constraint, getattr(self, name), f"parameter {name}")
        super().__init__()

    def __getstate__(self) -> dict[str, Any]:
        with no_grad():  # `deepcopy` refuses tensors that have a history.
            return super().__getstate__()

    def _set_parameters(self, validate_args: bool | None, **parameters: Any) -> None:
        """Initialise a distribution of numbers, whose parameters broadcast to its batch."""
        tensors = broadcast_all(*parameters.values())
        vars(self).update(zip(parameters, tensors, strict=True))
        Distribution.__init__(self, tensors[0].shape, (), validate_args)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether distributions check their parameters and samples."""
        if value not in (True, False):
            raise ValueError(f"validation is on or off, not {value!r}")
        Distribution._validate_args = value

    def _require(self, constraint: constraints.Constraint, value: Tensor, role: str) -> None:
        if not value.is_meta and not constraint.check(value.detach()).all():
            raise ValueError(
                f"Expected {role} of {type(self).__name__} to satisfy the constraint "
                f"{constraint}, but found invalid values:\n{value}"
            )

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"a sample is a Tensor, not {type(value).__name__}")
        event, whole = self._event_shape, self._extended_shape()
        pairs = zip(reversed(value.shape), reversed(whole), strict=False)
        broadcasts = all(given == own or 1 in (given, own) for given, own in pairs)
        if not broadcasts or (event and value.shape[-len(event) :] != event):
            raise ValueError(
                f"a sample of {value.shape} does not fit a batch of {self._batch_shape} "
                f"with events of {event}"
            )
        if (support := self.support) is not None:
            self._require(support, value, "a sample")

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    def _extended_shape(self, sample_shape: Sizes = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """The blank object that a subclass's own `expand` fills."""
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            self._lacks("expand")
        return object.__new__(type(self)) if _instance is None else _instance

    def expand(self, batch_shape: Sizes, _instance: Any = None) -> Self:
        """The same distribution for a larger batch. Its parameters are views of these."""
        # Another library's constructor may have kept batched state that is not declared.
        if _instance is None and not type(self).__init__.__module__.startswith(__package__):
            self._lacks("expand")
        twin = object.__new__(type(self)) if _instance is None else _instance
        declared, rank = self.arg_constraints, len(self._batch_shape)
        for name, value in vars(self).items():
            if isinstance(value, Distribution):
                value = value.expand((*batch_shape, *value.batch_shape[rank:]))
            elif name in declared:
                value = value.expand((*batch_shape, *value.shape[rank:]))
            vars(twin).setdefault(name, value)
        twin._batch_shape = Size(batch_shape)
        return twin

    def _lacks(self, member: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} does not implement {member}")

    @property
    def mean(self) -> Tensor:
        self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def sample(self, sample_shape: Sizes = ()) -> Tensor:
        """Draw values that are constants to autograd."""
        with no_grad():
            return self._draw(sample_shape)

    def _draw(self, sample_shape: Sizes) -> Tensor:
        return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        """Draw values through which gradients reach the parameters."""
        self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability if the support is discrete."""
        self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        self._lacks("icdf")

    def entropy(self) -> Tensor:
        self._lacks("entropy")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    def _outcomes(self) -> Tensor:
        """Every possible event, along the first dimension."""
        self._lacks("enumerate_support")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible event, ahead of the batch's dimensions, which are 1 unless `expand`."""
        outcomes = self._outcomes()
        count = outcomes.shape[0]
        outcomes = outcomes.view(count, *[1] * len(self._batch_shape), *self._event_shape)
        return outcomes.expand(self._extended_shape((count,))) if expand else outcomes

    def __repr__(self) -> str:
        held = [(name, vars(self)[name]) for name in self.arg_constraints if name in vars(self)]
        shown = [f"{name}: {each if each.numel() == 1 else each.shape}" for name, each in held]
        return f"{type(self).__name__}({', '.join(shown)})"
