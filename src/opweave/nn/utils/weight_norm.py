"""Weight normalization by a hook. `parametrizations.weight_norm` supersedes it."""

from __future__ import annotations

import opweave
from opweave.core.tensor import Tensor
from opweave.nn.modules import Module
from opweave.nn.parameter import Parameter
from opweave.nn.utils.recomputed import RecomputedWeight


class WeightNorm(RecomputedWeight):
    suffixes = ("g", "v")
    dim: int

    def compute_weight(self, module: Module) -> Tensor:
        length, direction = self.parts(module)
        return opweave._weight_norm(direction, length, self.dim)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Replace a parameter by its length `<name>_g` and its direction `<name>_v`."""
    hook = WeightNorm(module, name)
    hook.dim, weight = -1 if dim is None else dim, getattr(module, name).data
    length, direction = Parameter(opweave.norm_except_dim(weight, 2, hook.dim)), Parameter(weight)
    hook.attach(module, opweave._weight_norm(direction, length, hook.dim), length, direction)
    return module


def remove_weight_norm(module: Module, name: str = "weight") -> Module:
    """Undo `weight_norm`, keeping the weight's present value."""
    return WeightNorm.detach(module, name)
