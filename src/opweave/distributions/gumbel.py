"""The Gumbel distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.distributions.families import LocationScale
from opweave.distributions.transforms import AffineTransform, ExpTransform, Transform
from opweave.distributions.uniform import Uniform
from opweave.distributions.utils import (
    EULER,
    Sizes,
)


class Gumbel(LocationScale):
    """The limit of the largest of many draws."""

    _standard_mean = EULER
    _standard_variance = math.pi**2 / 6
    _standard_entropy = 1 + EULER
    _derived_fields = ("base_dist", "transforms")

    @property
    def base_dist(self) -> Uniform:
        limits = finfo(self.loc.dtype)
        return Uniform(self.loc.new_full(self._batch_shape, limits.tiny), 1 - limits.eps)

    @property
    def transforms(self) -> list[Transform]:
        logarithm = ExpTransform().inv
        return [
            logarithm,
            AffineTransform(0, -1),
            logarithm,
            AffineTransform(self.loc, -self.scale),
        ]

    def _standard_draw(self, sample_shape: Sizes, memory: Tensor) -> Tensor:
        limits = finfo(memory.dtype)
        return self._standard_icdf(memory.uniform_() * (1 - limits.eps) + limits.tiny)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -z - (-z).exp()

    def _standard_cdf(self, z: Tensor) -> Tensor:
        return (-(-z).exp()).exp()

    def _standard_icdf(self, share: Tensor) -> Tensor:
        return -(-share.log()).log()
