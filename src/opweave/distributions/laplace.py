"""The Laplace distribution."""

from __future__ import annotations

import math

from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.distributions.families import LocationScale
from opweave.distributions.utils import (
    Sizes,
)


class Laplace(LocationScale):
    """A density that falls exponentially on both sides of `loc`."""

    _standard_variance = 2.0
    _standard_entropy = 1 + math.log(2)

    def _standard_draw(self, sample_shape: Sizes, memory: Tensor) -> Tensor:
        return self._from_signed_share(memory.uniform_(finfo(memory.dtype).eps - 1, 1))

    def _from_signed_share(self, share: Tensor) -> Tensor:
        side = 1 - 2 * (share < 0).to(share.dtype)  # `sign` would lose the slope at the median
        return -side * (-side * share).log1p()

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -z.abs() - math.log(2)

    def _standard_cdf(self, z: Tensor) -> Tensor:
        tail = z.where(z < 0, -z).exp() / 2
        return tail.where(z < 0, 1 - tail)

    def _standard_icdf(self, share: Tensor) -> Tensor:
        return self._from_signed_share(2 * share - 1)
