"""The multivariate normal distribution whose covariance is a diagonal plus a part of low rank."""

from __future__ import annotations

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import broadcast_shapes
from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.distribution import Distribution, validated
from opweave.distributions.normal import LOG_SQRT_TAU
from opweave.distributions.utils import Sizes, draw_like


class LowRankMultivariateNormal(Distribution):
    """The covariance is `cov_factor @ cov_factor.mT + diag(cov_diag)`."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    support = constraints.real_vector
    has_rsample = True
    _derived_fields = ("_capacitance_tril", "_unbroadcasted_cov_diag", "_unbroadcasted_cov_factor")
    _unbroadcasted_cov_diag = property(lambda self: self.cov_diag)
    _unbroadcasted_cov_factor = property(lambda self: self.cov_factor)

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        event = loc.shape[-1:]
        if not event or not event == cov_factor.shape[-2:-1] == cov_diag.shape[-1:]:
            raise ValueError(
                f"a cov_factor of {cov_factor.shape} and a cov_diag of {cov_diag.shape} do not "
                f"fit a loc of {loc.shape}"
            )
        batch = broadcast_shapes(loc._shape[:-1], cov_factor._shape[:-2], cov_diag._shape[:-1])
        self.loc, self.cov_diag = loc.expand((*batch, -1)), cov_diag.expand((*batch, -1))
        self.cov_factor = cov_factor.expand((*batch, -1, -1))
        super().__init__(batch, event, validate_args)

    @property
    def _capacitance_tril(self) -> Tensor:
        scaled = self.cov_factor.mT / self.cov_diag.unsqueeze(-2)
        identity = aten.eye(scaled.shape[-2], dtype=scaled.dtype, device=scaled.device)
        return aten.linalg_cholesky(identity + scaled @ self.cov_factor)

    def _woodbury(self) -> tuple[Tensor, Tensor]:
        """`C`, for a precision of `diag(1 / cov_diag) - C.mT @ C`, and the log normalizer."""
        scaled, small = self.cov_factor.mT / self.cov_diag.unsqueeze(-2), self._capacitance_tril
        log_normalizer = (self.cov_diag.log() / 2 + LOG_SQRT_TAU).sum(-1)
        log_normalizer = log_normalizer + small.diagonal(0, -2, -1).log().sum(-1)
        return aten.linalg_solve_triangular(small, scaled, upper=False), log_normalizer

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self.cov_factor.square().sum(-1) + self.cov_diag

    @property
    def covariance_matrix(self) -> Tensor:
        return self.cov_factor @ self.cov_factor.mT + self.cov_diag.diag_embed()

    @property
    def precision_matrix(self) -> Tensor:
        correction, _ = self._woodbury()
        return self.cov_diag.reciprocal().diag_embed() - correction.mT @ correction

    @property
    def scale_tril(self) -> Tensor:
        return aten.linalg_cholesky(self.covariance_matrix)

    def rsample(self, sample_shape: Sizes = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        shared = draw_like(self.loc, (*shape[:-1], self.cov_factor.shape[-1], 1)).normal_()
        own = draw_like(self.loc, shape).normal_()
        return self.loc + (self.cov_factor @ shared).squeeze(-1) + self.cov_diag.sqrt() * own

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        offset, (correction, log_normalizer) = value - self.loc, self._woodbury()
        explained = (correction @ offset.unsqueeze(-1)).square().sum((-2, -1))
        return (explained - (offset.square() / self.cov_diag).sum(-1)) / 2 - log_normalizer

    def entropy(self) -> Tensor:
        return self._woodbury()[1] + self._event_shape[0] / 2
