"""The sets that a distribution's parameters and samples belong to."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo

__all__ = [
    *("Constraint", "MixtureSameFamilyConstraint", "boolean", "cat", "corr_cholesky", "dependent"),
    *("dependent_property", "greater_than", "greater_than_eq", "half_open_interval", "independent"),
    *("integer_interval", "interval", "is_dependent", "less_than", "lower_cholesky"),
    *("lower_triangular", "multinomial", "nonnegative", "nonnegative_integer", "one_hot"),
    *("positive", "positive_definite", "positive_integer", "positive_semidefinite", "real"),
    *("real_vector", "simplex", "square", "stack", "symmetric", "unit_interval"),
]
_TOLERANCE = 1e-6


class Constraint:
    """A set. The last `event_dim` dimensions of a tensor make up one candidate member."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Any:
        """Which events of `value` are in the set."""
        raise NotImplementedError(f"{type(self).__name__} does not implement check")

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__.lstrip('_')}({settings})"


class _Dependent(Constraint):
    """Stands for a set that only an instance of the distribution can name."""

    def __init__(self, *, is_discrete: Any = None, event_dim: Any = None) -> None:
        known = {"is_discrete": is_discrete, "event_dim": event_dim}
        self._known = {name: value for name, value in known.items() if value is not None}

    def _trait(self, name: str) -> Any:
        if name not in self._known:
            raise NotImplementedError(f"{name} is not known until the distribution is made")
        return self._known[name]

    is_discrete: Any = property(lambda self: self._trait("is_discrete"))
    event_dim: Any = property(lambda self: self._trait("event_dim"))

    def __call__(self, **traits: Any) -> "_Dependent":
        return _Dependent(**self._known | traits)

    def check(self, value: Tensor) -> NoReturn:
        raise ValueError("a dependent constraint can't be checked")

    def __repr__(self) -> str:
        return "Dependent()"


class _DependentProperty(property, _Dependent):
    """A property that reads as a dependent constraint on the class."""

    def __init__(self, fn: Callable[[Any], Any] | None = None, **traits: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **traits)

    def __call__(self, fn: Callable[[Any], Any]) -> Any:  # type: ignore[override]
        return _DependentProperty(fn, **self._known)


def is_dependent(constraint: Constraint) -> bool:
    return isinstance(constraint, _Dependent)


class _IndependentConstraint(Constraint):
    """Joins the last dimensions of a batch into one event, which is valid if all its parts are."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        if reinterpreted_batch_ndims < 0:
            raise ValueError(f"can't join {reinterpreted_batch_ndims} dimensions")
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    is_discrete: Any = property(lambda self: self.base_constraint.is_discrete)
    event_dim: Any = property(
        lambda self: self.base_constraint.event_dim + self.reinterpreted_batch_ndims
    )

    def check(self, value: Tensor) -> Any:
        if value.ndim < self.event_dim:
            raise ValueError(f"an event has {self.event_dim} dimensions, but got {value.shape}")
        parts, count = self.base_constraint.check(value), self.reinterpreted_batch_ndims
        return parts.flatten(-count).all(-1) if count else parts

    def __repr__(self) -> str:
        return f"IndependentConstraint({self.base_constraint}, {self.reinterpreted_batch_ndims})"


class MixtureSameFamilyConstraint(Constraint):
    """What every component of a mixture supports."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint

    is_discrete: Any = property(lambda self: self.base_constraint.is_discrete)
    event_dim: Any = property(lambda self: self.base_constraint.event_dim)

    def check(self, value: Tensor) -> Any:
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)


class _Real(Constraint):
    def check(self, value: Tensor) -> Any:
        return ~value.isnan()


class _Boolean(Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Any:
        return (value == 0) | (value == 1)


class _BoundedBelow(Constraint):
    def __init__(self, lower_bound: Any) -> None:
        self.lower_bound = lower_bound


class _GreaterThan(_BoundedBelow):
    def check(self, value: Tensor) -> Any:
        return value > self.lower_bound


class _GreaterThanEq(_BoundedBelow):
    def check(self, value: Tensor) -> Any:
        return value >= self.lower_bound


class _IntegerGreaterThan(_BoundedBelow):
    is_discrete = True

    def check(self, value: Tensor) -> Any:
        return (value >= self.lower_bound) & (value % 1 == 0)


class _LessThan(Constraint):
    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Any:
        return value < self.upper_bound


class _Bounded(Constraint):
    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Any:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class _Interval(_Bounded): ...


class _HalfOpenInterval(_Bounded):
    def check(self, value: Tensor) -> Any:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class _IntegerInterval(_Bounded):
    is_discrete = True

    def check(self, value: Tensor) -> Any:
        return super().check(value) & (value % 1 == 0)


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Any:
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < _TOLERANCE)


class _OneHot(Constraint):
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Any:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)


class _Multinomial(_LessThan):
    """Counts that add up to `upper_bound` at most."""

    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Any:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


class _LowerTriangular(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Any:
        return (value == value.tril()).flatten(-2).all(-1)


class _LowerCholesky(_LowerTriangular):
    def check(self, value: Tensor) -> Any:
        return super().check(value) & (value.diagonal(0, -2, -1) > 0).all(-1)


class _CorrCholesky(_LowerCholesky):
    def check(self, value: Tensor) -> Any:
        slack = 10 * value.shape[-1] * finfo(value.dtype).eps
        lengths = value.detach().square().sum(-1).sqrt()
        return super().check(value) & ((lengths - 1).abs() <= slack).all(-1)


class _Square(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Any:
        rows, columns = value.shape[-2:]
        return value.new_full(value.shape[:-2], rows == columns, dtype=dtypes.bool)


class _Symmetric(_Square):
    def check(self, value: Tensor) -> Any:
        if value.shape[-2] != value.shape[-1]:
            return super().check(value)
        mirrored = value.isclose(value.mT, atol=_TOLERANCE).flatten(-2).all(-1)
        return mirrored & self._has_spectrum(value.detach().where(mirrored[..., None, None], 0))

    def _has_spectrum(self, matrix: Tensor) -> Any:
        return True


class _PositiveSemidefinite(_Symmetric):
    def _has_spectrum(self, matrix: Tensor) -> Any:
        return (aten.linalg_eigvalsh(matrix) >= 0).all(-1)


class _PositiveDefinite(_Symmetric):
    def _has_spectrum(self, matrix: Tensor) -> Any:
        return aten.linalg_cholesky_ex(matrix)[1] == 0


class _Joined(Constraint):
    """A constraint of its own for each part of dimension `dim`."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim

    is_discrete: Any = property(lambda self: any(each.is_discrete for each in self.cseq))
    _part_dims = property(lambda self: max(each.event_dim for each in self.cseq))

    def _check_parts(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [
            independent(each, self._part_dims - each.event_dim).check(part)
            for each, part in zip(self.cseq, parts, strict=True)
        ]


class _Cat(_Joined):
    event_dim: Any = _Joined._part_dims

    def __init__(
        self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None
    ) -> None:
        super().__init__(cseq, dim)
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)
        if len(self.lengths) != len(self.cseq):
            raise ValueError(f"got {len(self.lengths)} lengths for {len(self.cseq)} parts")

    def check(self, value: Tensor) -> Any:
        found = self._check_parts(value.split(self.lengths, self.dim))
        axis = self.dim % value.ndim
        return aten.cat(found, axis) if axis < found[0].ndim else aten.stack(found).all(0)


class _Stack(_Joined):
    # A dimension among those of an event is one of them.
    event_dim: Any = property(lambda self: self._part_dims + (-self._part_dims <= self.dim < 0))

    def check(self, value: Tensor) -> Any:
        found = self._check_parts(value.unbind(self.dim))
        axis = self.dim % value.ndim
        return aten.stack(found, axis) if axis <= found[0].ndim else aten.stack(found).all(0)


dependent = _Dependent()
dependent_property: Any = _DependentProperty
independent = _IndependentConstraint
greater_than = _GreaterThan
greater_than_eq = _GreaterThanEq
less_than = _LessThan
interval = _Interval
half_open_interval = _HalfOpenInterval
integer_interval = _IntegerInterval
multinomial = _Multinomial
cat = _Cat
stack = _Stack

real = _Real()
real_vector = independent(real, 1)
positive = greater_than(0.0)
nonnegative = greater_than_eq(0.0)
unit_interval = interval(0.0, 1.0)
boolean = _Boolean()
nonnegative_integer = _IntegerGreaterThan(0)
positive_integer = _IntegerGreaterThan(1)
simplex = _Simplex()
one_hot = _OneHot()
lower_triangular = _LowerTriangular()
lower_cholesky = _LowerCholesky()
corr_cholesky = _CorrCholesky()
square = _Square()
symmetric = _Symmetric()
positive_semidefinite = _PositiveSemidefinite()
positive_definite = _PositiveDefinite()
