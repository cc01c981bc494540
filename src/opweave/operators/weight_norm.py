"""A weight as a direction and a length."""

from __future__ import annotations

from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.tensor import Tensor
from opweave.operators.declare import composite


@composite("norm_except_dim(Tensor v, int pow=2, int dim=0) -> Tensor", out=False)
def norm_except_dim(v: Tensor, pow: int, dim: int) -> Tensor:
    """The norm of each slice along `dim`. Here -1 means the whole tensor, not the last one."""
    if dim == -1:
        return aten.linalg_vector_norm(v, pow)
    kept = wrap_dim(dim, v.ndim)
    others = [each for each in range(v.ndim) if each != kept]
    if not others:
        return aten.linalg_vector_norm(v.unsqueeze(-1), pow, [-1])
    return aten.linalg_vector_norm(v, pow, others, True)


@composite("_weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor", out=False)
def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return v * (g / aten.norm_except_dim(v, 2, dim))
