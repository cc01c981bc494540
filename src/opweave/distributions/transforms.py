"""Functions of random variables, with their inverses and Jacobians."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NoReturn

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Size, broadcast_shapes
from opweave.core.portable import Portable
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution
from opweave.distributions.utils import (
    Sizes,
    Value,
    broadcast_all,
    sum_last,
    triangle_side,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)

__all__ = [
    *("AbsTransform", "AffineTransform", "CatTransform", "ComposeTransform"),
    *("CorrCholeskyTransform", "CumulativeDistributionTransform", "ExpTransform"),
    *("IndependentTransform", "LowerCholeskyTransform", "PositiveDefiniteTransform"),
    *("PowerTransform", "ReshapeTransform", "SigmoidTransform", "SoftmaxTransform"),
    *("SoftplusTransform", "StackTransform", "StickBreakingTransform", "TanhTransform"),
    *("Transform", "identity_transform"),
]


def _joined(constraint: constraints.Constraint, event_dim: int) -> constraints.Constraint:
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra else constraint


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return bool((first == second).all())
    return first == second


def _inside_unit_interval(share: Tensor) -> Tensor:
    limits = finfo(share.dtype)
    return share.clamp(limits.tiny, 1 - limits.eps)


class Transform(Portable):
    """A function that a subclass defines with `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1` it remembers its last argument and result, so that inverting that result is
    exact.
    """

    bijective: Any = False
    domain: Any
    codomain: Any
    # The attributes that decide equality, for a transform that is not only equal to itself.
    _settings: ClassVar[tuple[str, ...] | None] = None
    _cached_x_y: tuple[Any, Any] = (None, None)
    _inv: Any = None  # of an inverse, the transform that it undoes
    _derived_fields: ClassVar[tuple[str, ...]] = ("_inv",)

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size is 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        if cache_size or "_cached_x_y" in vars(self):
            self._cached_x_y = (None, None)
        super().__init__()

    def _lacks(self, member: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} does not implement {member}")

    def _call(self, x: Tensor) -> Tensor:
        self._lacks("_call")

    def _inverse(self, y: Tensor) -> Tensor:
        self._lacks("_inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """How much the transform stretches volumes at `x`, whose image is `y`."""
        self._lacks("log_abs_det_jacobian")

    @property
    def sign(self) -> Any:
        """1 where a function of one number rises, and -1 where it falls."""
        self._lacks("sign")

    @property
    def event_dim(self) -> int:
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError("the domain and the codomain differ in event_dim: ask one of them")
        return self.domain.event_dim

    @property
    def inv(self) -> "Transform":
        return _InverseTransform(self)

    def forward_shape(self, shape: Sizes) -> Sizes:
        return shape

    def inverse_shape(self, shape: Sizes) -> Sizes:
        return self.forward_shape(shape)

    def with_cache(self, cache_size: int = 1) -> "Transform":
        twin = copy.copy(self)
        Transform.__init__(twin, cache_size)
        return self if cache_size == self._cache_size else twin

    def __call__(self, x: Tensor) -> Tensor:
        known_x, known_y = self._cached_x_y
        y = known_y if x is known_x else self._call(x)
        if self._cache_size:
            self._cached_x_y = (x, y)
        return y

    def _inv_call(self, y: Tensor) -> Tensor:
        known_x, known_y = self._cached_x_y
        x = known_x if y is known_y else self._inverse(y)
        if self._cache_size:
            self._cached_x_y = (x, y)
        return x

    def __eq__(self, other: object) -> bool:
        if self._settings is None or type(other) is not type(self):
            return self is other
        return all(_same(getattr(self, name), getattr(other, name)) for name in self._settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _InverseTransform(Transform):
    _settings = ("_forward",)
    _derived_fields = ()
    domain = property(lambda self: self._forward.codomain)
    codomain = property(lambda self: self._forward.domain)
    bijective = property(lambda self: self._forward.bijective)
    sign: Any = property(lambda self: self._forward.sign)
    inv: Any = property(lambda self: self._forward)

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._inv = transform

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._inv = vars(self).pop("_forward", self._inv)  # its name in opweave 0.1

    @property
    def _forward(self) -> Transform:
        if self._inv is None:
            raise RuntimeError("PyTorch pickled this inverse without the transform that it undoes")
        return self._inv

    def _call(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sizes) -> Sizes:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Sizes) -> Sizes:
        return self._forward.forward_shape(shape)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self._forward.with_cache(cache_size).inv


class ComposeTransform(Transform):
    """Applies `parts` in order."""

    _settings = ("parts",)
    bijective = property(lambda self: all(part.bijective for part in self.parts))
    sign: Any = property(lambda self: math.prod(part.sign for part in self.parts))

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache() if cache_size else part for part in parts]

    def _event_dims(self) -> list[int]:
        """The dimensions of an event before each part, and after the last."""
        dims = [0]
        for part in self.parts:
            missing = max(part.domain.event_dim - dims[-1], 0)
            dims = [each + missing for each in dims]
            dims.append(dims[-1] + part.codomain.event_dim - part.domain.event_dim)
        return dims

    @constraints.dependent_property(is_discrete=False)
    def domain(self) -> constraints.Constraint:
        first = self.parts[0].domain if self.parts else constraints.real
        return _joined(first, self._event_dims()[0])

    @constraints.dependent_property(is_discrete=False)
    def codomain(self) -> constraints.Constraint:
        last = self.parts[-1].codomain if self.parts else constraints.real
        return _joined(last, self._event_dims()[-1])

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    def with_cache(self, cache_size: int = 1) -> Transform:
        return ComposeTransform(self.parts, cache_size)

    def _call(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda value, part: part(value), self.parts, x)

    def _log_stretch(self, stages: Sequence[Tensor]) -> Any:
        """The Jacobian's term, from the values before each part and after the last."""
        steps = zip(self.parts, self._event_dims(), stages, stages[1:], strict=False)
        return sum(
            sum_last(part.log_abs_det_jacobian(x, y), event_dim - part.domain.event_dim)
            for part, event_dim, x, y in steps
        )

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        stages = [x]
        for part in self.parts[:-1]:
            stages.append(part(stages[-1]))
        return self._log_stretch([*stages, y]) if self.parts else aten.zeros_like(x)

    def forward_shape(self, shape: Sizes) -> Sizes:
        return functools.reduce(lambda sizes, part: part.forward_shape(sizes), self.parts, shape)

    def inverse_shape(self, shape: Sizes) -> Sizes:
        return self.inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


identity_transform = ComposeTransform([])


class IndependentTransform(Transform):
    """Makes the last dimensions of a batch part of the event."""

    _settings = ("base_transform", "reinterpreted_batch_ndims")
    domain = property(lambda self: self._widen(self.base_transform.domain))
    codomain = property(lambda self: self._widen(self.base_transform.codomain))
    bijective = property(lambda self: self.base_transform.bijective)
    sign: Any = property(lambda self: self.base_transform.sign)

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    def _widen(self, constraint: constraints.Constraint) -> constraints.Constraint:
        return constraints.independent(constraint, self.reinterpreted_batch_ndims)

    def _call(self, x: Tensor) -> Tensor:
        _check_rank(x.shape, self.domain.event_dim)
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        _check_rank(y.shape, self.codomain.event_dim)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        each = self.base_transform.log_abs_det_jacobian(x, y)
        return sum_last(each, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Sizes) -> Sizes:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Sizes) -> Sizes:
        return self.base_transform.inverse_shape(shape)


def _check_rank(shape: Sizes, event_dim: int) -> None:
    if len(shape) < event_dim:
        raise ValueError(f"an event has {event_dim} dimensions, but got the shape {tuple(shape)}")


def _replace_event(shape: Sizes, old: Size, new: Size) -> Size:
    kept = len(shape) - len(old)
    if kept < 0 or tuple(shape[kept:]) != old:
        raise ValueError(f"the shape {tuple(shape)} does not end in {tuple(old)}")
    return Size((*shape[:kept], *new))


class ReshapeTransform(Transform):
    """Gives events of `in_shape` the shape `out_shape`."""

    _settings = ("in_shape", "out_shape")
    domain = property(lambda self: _joined(constraints.real, len(self.in_shape)))
    codomain = property(lambda self: _joined(constraints.real, len(self.out_shape)))
    bijective = True

    def __init__(self, in_shape: Sizes, out_shape: Sizes, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if math.prod(in_shape) != math.prod(out_shape):
            raise ValueError(f"{self.in_shape} and {self.out_shape} differ in their element counts")

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(_replace_event(x.shape, self.in_shape, Size(())))

    def forward_shape(self, shape: Sizes) -> Sizes:
        return _replace_event(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Sizes) -> Sizes:
        return _replace_event(shape, self.out_shape, self.in_shape)


class _Rising(Transform):
    """A rising function of each number, whose tensor settings broadcast with its argument."""

    _settings: ClassVar[tuple[str, ...]] = ()
    bijective = True
    domain: Any = constraints.real
    sign: Any = 1

    def forward_shape(self, shape: Sizes) -> Sizes:
        settings = [getattr(getattr(self, name), "_shape", ()) for name in self._settings]
        return Size(broadcast_shapes(tuple(shape), *settings))


class ExpTransform(_Rising):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _inside_unit_interval(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * aten.log_sigmoid(x) - x


class SoftplusTransform(_Rising):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return aten.softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return aten.log_sigmoid(x)


class TanhTransform(_Rising):
    """Results round to 1 from about 9 on, so give it a cache if they are to be inverted."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (aten.log_sigmoid(2 * x) - x) + math.log(4)


class PowerTransform(_Rising):
    """`x ** exponent`."""

    _settings = ("exponent",)
    domain = codomain = constraints.positive
    sign = property(lambda self: self.exponent.sign())

    def __init__(self, exponent: Value, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = broadcast_all(exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.exponent.abs().log() + (self.exponent - 1) * x.log()


class AffineTransform(_Rising):
    """`loc + scale * x`."""

    _settings = ("loc", "scale", "event_dim")
    domain = codomain = property(lambda self: _joined(constraints.real, self._event_dim))

    def __init__(self, loc: Value, scale: Value, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self._event_dim = loc, scale, event_dim

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_event_dim" not in state:  # from opweave 0.1
            self._event_dim = state["domain"].event_dim

    @property
    def sign(self) -> Any:
        scale = self.scale
        return scale.sign() if isinstance(scale, Tensor) else int(scale > 0) - int(scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_last(broadcast_all(x, self.scale)[1].abs().log(), self.event_dim)


class CumulativeDistributionTransform(_Rising):
    """The `cdf` of `distribution`."""

    _settings = ("distribution",)
    domain = property(lambda self: self.distribution.support)
    codomain = constraints.unit_interval

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution = distribution

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)


class AbsTransform(Transform):
    _settings = ()
    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    _settings = ()
    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Transform):
    """Each number says what part of the rest is broken off. Zeros give equal shares."""

    _settings = ()
    domain, codomain = constraints.real_vector, constraints.simplex
    bijective = True

    def _log_pieces_left(self, like: Tensor) -> Tensor:
        return aten.arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()

    def _log_shares(self, x: Tensor) -> Tensor:
        odds = x - self._log_pieces_left(x)
        rest = aten.constant_pad_nd(aten.log_sigmoid(-odds).cumsum(-1), (1, 0))
        return rest + aten.constant_pad_nd(aten.log_sigmoid(odds), (0, 1))

    def _call(self, x: Tensor) -> Tensor:
        return self._log_shares(x).exp()

    def _inverse(self, y: Tensor) -> Tensor:
        rest = y[..., 1:].flip(-1).cumsum(-1).flip(-1).clamp(min=finfo(y.dtype).tiny)
        return y[..., :-1].log() - rest.log() + self._log_pieces_left(rest)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._log_shares(x).sum(-1)

    def forward_shape(self, shape: Sizes) -> Sizes:
        _check_rank(shape, 1)
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Sizes) -> Sizes:
        _check_rank(shape, 1)
        return Size((*shape[:-1], shape[-1] - 1))


class LowerCholeskyTransform(Transform):
    """Keeps what is below the diagonal, and exponentiates the diagonal."""

    _settings = ()
    domain = constraints.independent(constraints.real, 2)
    codomain: Any = constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + aten.diag_embed(x.diagonal(0, -2, -1).exp())

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + aten.diag_embed(y.diagonal(0, -2, -1).log())


class PositiveDefiniteTransform(LowerCholeskyTransform):
    codomain = constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = super()._call(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return super()._inverse(aten.linalg_cholesky(y))


class CorrCholeskyTransform(Transform):
    """Onto the Cholesky factor of a correlation matrix, whose rows have length 1.

    The numbers fill the rows below the diagonal. The `tanh` of each says what part of its row's
    remaining length it takes, and the diagonal gets the rest.
    """

    _settings = ()
    domain, codomain = constraints.real_vector, constraints.corr_cholesky
    bijective = True

    def _log_lengths(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each element, the logarithm of its `1 / cosh`, and of the length left before it."""
        kept = vec_to_tril_matrix(aten.log_sigmoid(2 * x) - x + math.log(2), -1)
        return kept, aten.constant_pad_nd(kept[..., :-1].cumsum(-1), (1, 0))

    def _call(self, x: Tensor) -> Tensor:
        shares = vec_to_tril_matrix(x.tanh(), -1)
        whole = aten.eye(shares.shape[-1], dtype=shares.dtype, device=shares.device)
        return (shares + whole) * self._log_lengths(x)[1].exp()

    def _inverse(self, y: Tensor) -> Tensor:
        squares_after = y[..., 1:].square().flip(-1).cumsum(-1).flip(-1)
        after = tril_matrix_to_vec(aten.constant_pad_nd(squares_after, (0, 1)), -1).sqrt()
        return (tril_matrix_to_vec(y, -1) / after).asinh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        kept, left = self._log_lengths(x)
        return (2 * kept + left).tril(-1).sum((-2, -1))

    def forward_shape(self, shape: Sizes) -> Sizes:
        _check_rank(shape, 1)
        side = triangle_side(shape[-1], -1)
        return Size((*shape[:-1], side, side))

    def inverse_shape(self, shape: Sizes) -> Sizes:
        _check_rank(shape, 2)
        if shape[-2] != shape[-1]:
            raise ValueError(f"expected square matrices, not the shape {tuple(shape)}")
        return Size((*shape[:-2], shape[-1] * (shape[-1] - 1) // 2))


class _Piecewise(Transform):
    """A transform of its own for each part of dimension `dim`."""

    bijective = property(lambda self: all(each.bijective for each in self.transforms))
    domain = property(lambda self: self._beside([each.domain for each in self.transforms]))
    codomain = property(lambda self: self._beside([each.codomain for each in self.transforms]))

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms = [each.with_cache() if cache_size else each for each in tseq]
        self.dim = dim

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        self._lacks("_split")

    def _join(self, parts: list[Tensor], dim: int) -> Tensor:
        self._lacks("_join")

    def _parts(self, *wholes: Tensor) -> Iterator[tuple[Any, ...]]:
        return zip(self.transforms, *map(self._split, wholes), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return self._join([each(part) for each, part in self._parts(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._join([each.inv(part) for each, part in self._parts(y)], self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        event_dim = max(each.domain.event_dim for each in self.transforms)
        terms = [
            sum_last(each.log_abs_det_jacobian(*parts), event_dim - each.domain.event_dim)
            for each, *parts in self._parts(x, y)
        ]
        axis = self.dim % x.ndim
        is_in_batch = axis < x.ndim - event_dim
        return self._join(terms, axis) if is_in_batch else aten.stack(terms).sum(0)


class CatTransform(_Piecewise):
    """Applies each of `tseq` to a run of dimension `dim`, which has one of `lengths` or is 1."""

    _settings = ("transforms", "dim", "lengths")
    length = property(lambda self: sum(self.lengths))

    def __init__(
        self,
        tseq: Sequence[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.lengths = constraints.cat([each.domain for each in tseq], dim, lengths).lengths

    def _beside(self, sets: list[constraints.Constraint]) -> constraints.Constraint:
        return constraints.cat(sets, self.dim, self.lengths)

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.split(self.lengths, self.dim)

    def _join(self, parts: list[Tensor], dim: int) -> Tensor:
        return aten.cat(parts, dim)


class StackTransform(_Piecewise):
    """Applies each of `tseq` to one slice of dimension `dim`."""

    _settings = ("transforms", "dim")

    def _beside(self, sets: list[constraints.Constraint]) -> constraints.Constraint:
        return constraints.stack(sets, self.dim)

    def _split(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.unbind(self.dim)

    def _join(self, parts: list[Tensor], dim: int) -> Tensor:
        return aten.stack(parts, dim)
