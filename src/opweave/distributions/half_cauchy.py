"""The half-Cauchy distribution."""

from __future__ import annotations

import math

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions.cauchy import Cauchy
from opweave.distributions.transformed_distribution import Folded


class HalfCauchy(Folded):
    """The magnitude of a Cauchy variable with median 0."""

    _unfolded = Cauchy

    @property
    def mean(self) -> Tensor:
        return aten.full_like(self.scale, math.inf)

    variance = mean
