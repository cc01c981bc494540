"""The Wishart distribution."""

from __future__ import annotations

import math

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import broadcast_shapes
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.chi2 import Chi2
from opweave.distributions.distribution import validated
from opweave.distributions.multivariate_normal import Covarying
from opweave.distributions.utils import Sizes, Value, draw_like
from opweave.operators.creation import as_tensor


def _log_determinant(factor: Tensor) -> Tensor:
    return 2 * factor.diagonal(0, -2, -1).log().sum(-1)


class Wishart(Covarying):
    """The sum of the outer products of `df` centred normal vectors."""

    arg_constraints = {**Covarying.arg_constraints, "df": constraints.positive}
    support = constraints.positive_definite
    has_rsample = True
    _derived_fields = ("_batch_dims", "_dist_chi2")

    def __init__(
        self,
        df: Value,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = self._given_matrix(covariance_matrix, precision_matrix, scale_tril)
        df = as_tensor(df, dtype=matrix.dtype, device=matrix.device)
        if matrix.ndim < 2 or (df <= matrix.shape[-1] - 1).any():
            raise ValueError(f"df must exceed the order less 1 of a {name}, here of {matrix.shape}")
        batch = broadcast_shapes(df._shape, matrix._shape[:-2])
        self.df = df.expand(batch)
        self._set_matrix(name, matrix, batch, matrix.shape[-2:], validate_args)

    @property
    def _order(self) -> int:
        return self._event_shape[-1]

    @property
    def _batch_dims(self) -> list[int]:
        return list(range(-1, -1 - len(self._batch_shape), -1))

    @property
    def _dist_chi2(self) -> Chi2:
        return Chi2(self._falling_df, False)

    @property
    def _falling_df(self) -> Tensor:
        steps = aten.arange(self._order, dtype=self.df.dtype, device=self.df.device)
        return self.df.unsqueeze(-1) - steps

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df - self._order - 1
        return excess.masked_fill(excess <= 0, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        diagonal = self.covariance_matrix.diagonal(0, -2, -1)
        products = diagonal.unsqueeze(-1) * diagonal.unsqueeze(-2)
        return self.df[..., None, None] * (self.covariance_matrix.square() + products)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        # Bartlett's decomposition.
        diagonal = self._dist_chi2.rsample(sample_shape).sqrt()
        below = draw_like(self.df, self._extended_shape(sample_shape)).normal_().tril(-1)
        factor = self._unbroadcasted_scale_tril @ (diagonal.diag_embed() + below)
        return factor @ factor.mT

    @property
    def _log_normalizer(self) -> Tensor:
        volume = self._order * math.log(2) + _log_determinant(self._unbroadcasted_scale_tril)
        return self.df / 2 * volume + (self.df / 2).mvlgamma(self._order)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        power = (self.df - self._order - 1) / 2 * aten.linalg_slogdet(value)[1]
        return power - (self.precision_matrix * value).sum((-2, -1)) / 2 - self._log_normalizer

    def entropy(self) -> Tensor:
        mean_log = ((self._falling_df / 2).digamma() + math.log(2)).sum(-1)
        mean_log = mean_log + _log_determinant(self._unbroadcasted_scale_tril)
        power = (self.df - self._order - 1) / 2 * mean_log
        return self._log_normalizer - power + self.df * self._order / 2
