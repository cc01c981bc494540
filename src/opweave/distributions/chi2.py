"""The chi-squared distribution."""

from __future__ import annotations

from opweave.core.tensor import Tensor
from opweave.distributions.gamma import Gamma
from opweave.distributions.utils import (
    Value,
)


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal variables."""

    def __init__(self, df: Value, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        return 2 * self.concentration
