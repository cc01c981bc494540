"""Differences and integrals of sampled values."""

from __future__ import annotations

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare import composite


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last along `dim`, and all but the first."""
    return aten.slice(x, dim, None, -1), aten.slice(x, dim, 1)


@composite(
    "diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor"
)
def diff(self: Tensor, n: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Tensor:
    if not self.ndim:
        raise RuntimeError("expected a tensor with at least one dimension")
    if n < 0:
        raise RuntimeError(f"the order n must not be negative, but is {n}")
    dim = wrap_dim(dim, self.ndim)
    parts = [each for each in (prepend, self, append) if each is not None]
    if len({each.ndim for each in parts}) > 1:
        raise RuntimeError(f"prepend and append must have the input's {self.ndim} dimensions")
    if n == 0:
        return self.clone()
    x = aten.cat(parts, dim) if len(parts) > 1 else self
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after != before if x._dtype is dtypes.bool else after - before
        if known(x._shape[dim] == 0):
            break
    return x
