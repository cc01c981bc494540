"""The multivariate normal distribution."""

from __future__ import annotations

import math

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import broadcast_shapes
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.normal import LOG_SQRT_TAU
from opweave.distributions.utils import (
    Sizes,
    draw_like,
    lazy_property,
)


def _inverse_of_lower(matrix: Tensor) -> Tensor:
    identity = aten.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return aten.linalg_solve_triangular(matrix, identity, upper=False)


class Covarying(Distribution):
    """Given one of three matrices, from which the others follow."""

    arg_constraints = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }

    @staticmethod
    def _given_matrix(*matrices: Tensor | None) -> tuple[str, Tensor]:
        offered = zip(Covarying.arg_constraints, matrices, strict=True)
        given = [(name, matrix) for name, matrix in offered if matrix is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of {', '.join(Covarying.arg_constraints)}")
        return given[0]

    def _set_matrix(
        self, name: str, matrix: Tensor, batch: Sizes, event: Sizes, validate_args: bool | None
    ) -> None:
        setattr(self, name, matrix)  # checked once, not for each member of the batch
        Distribution.__init__(self, batch, event, validate_args)
        setattr(self, name, self._for_batch(matrix))
        if name == "covariance_matrix":
            matrix = aten.linalg_cholesky(matrix)
        elif name == "precision_matrix":
            # In reversed order the factor is an upper one, whose inverse's transpose is lower.
            reversed_factor = aten.linalg_cholesky(matrix.flip(-2, -1))
            matrix = _inverse_of_lower(reversed_factor.flip(-2, -1).mT)
        self._unbroadcasted_scale_tril = matrix

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand((*self._batch_shape, -1, -1))

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        inverse = _inverse_of_lower(self._unbroadcasted_scale_tril)
        return self._for_batch(inverse.mT @ inverse)


class MultivariateNormal(Covarying):
    """Given by its mean and one of three matrices. `scale_tril` needs no factorization."""

    arg_constraints = {"loc": constraints.real_vector, **Covarying.arg_constraints}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = self._given_matrix(covariance_matrix, precision_matrix, scale_tril)
        if not loc.ndim or matrix.shape[-2:] != (loc.shape[-1],) * 2:
            raise ValueError(f"a {name} of {matrix.shape} does not fit a loc of {loc.shape}")
        batch = broadcast_shapes(loc._shape[:-1], matrix._shape[:-2])
        self.loc = loc.expand((*batch, -1))
        self._set_matrix(name, matrix, batch, loc.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self.loc.shape)

    @property
    def _log_normalizer(self) -> Tensor:
        spreads = self._unbroadcasted_scale_tril.diagonal(0, -2, -1)
        return (spreads.log() + LOG_SQRT_TAU).sum(-1)

    def _squared_distance(self, offsets: Tensor) -> Tensor:
        """The squared lengths of vectors, in units of the spread along them."""
        factor = self._unbroadcasted_scale_tril
        # Vectors that share a matrix become the columns of one system.
        shared = max(offsets.ndim + 1 - factor.ndim, 0)
        leading = offsets.shape[:shared]
        columns = offsets.reshape((math.prod(leading), *offsets.shape[shared:])).movedim(0, -1)
        lengths = aten.linalg_solve_triangular(factor, columns, upper=False).square().sum(-2)
        return lengths.movedim(-1, 0).reshape((*leading, *lengths.shape[:-1]))

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        noise = draw_like(self.loc, self._extended_shape(sample_shape)).normal_()
        return self.loc + (noise.unsqueeze(-2) @ self._unbroadcasted_scale_tril.mT).squeeze(-2)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._squared_distance(value - self.loc) - self._log_normalizer

    def entropy(self) -> Tensor:
        return (self._log_normalizer + self._event_shape[0] / 2).expand(self._batch_shape)
