"""Student's t distribution."""

import math

from opweave.core.tensor import Tensor
from opweave.distributions import constraints
from opweave.distributions.chi2 import Chi2
from opweave.distributions.families import LocationScale
from opweave.distributions.utils import (
    Sizes,
    Value,
)


class StudentT(LocationScale):
    """A bell curve whose tails are the heavier the fewer its degrees of freedom, `df`."""

    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}
    df: Tensor
    _derived_fields = ("_chi2",)

    def __init__(
        self, df: Value, loc: Value = 0.0, scale: Value = 1.0, validate_args: bool | None = None
    ) -> None:
        self._set_parameters(validate_args, df=df, loc=loc, scale=scale)

    @property
    def _chi2(self) -> Chi2:
        return Chi2(self.df, False)

    @property
    def mean(self) -> Tensor:
        return self.loc.where(self.df > 1, math.nan)

    @property
    def _standard_variance(self) -> Tensor:
        finite = self.df / (self.df - 2).where(self.df > 2, 1)
        return finite.where(self.df > 2, math.inf).where(self.df > 1, math.nan)

    @property
    def _log_normalizer(self) -> Tensor:
        half = self.df / 2
        return half.lgamma() - (half + 0.5).lgamma() + (self.df * math.pi).log() / 2

    @property
    def _standard_entropy(self) -> Tensor:
        half = self.df / 2
        return self._log_normalizer + (half + 0.5) * ((half + 0.5).digamma() - half.digamma())

    def _standard_draw(self, sample_shape: Sizes, memory: Tensor) -> Tensor:
        return memory.normal_() * (self._chi2.rsample(sample_shape) / self.df).rsqrt()

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return (self.df + 1) / -2 * (z.square() / self.df).log1p() - self._log_normalizer
