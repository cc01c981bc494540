"""Differences and integrals of sampled values."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim, wrap_dims
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite
from opweave.operators.declare.reducing import Dims, check_kind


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


def _along(vector: Tensor, like: Tensor, dim: int) -> Tensor:
    """Coordinates of the samples along `dim` of `like`, shaped to broadcast with it."""
    if vector._shape != (like._shape[dim],):
        raise RuntimeError(
            f"expected one coordinate for each of the {like._shape[dim]} samples along dimension "
            f"{dim}, not size {list(vector._shape)}"
        )
    return vector.reshape([size if each == dim else 1 for each, size in enumerate(like._shape)])


def _trapezoids(y: Tensor, spacing: Any, dim: int) -> tuple[Tensor, int]:
    """The area between each two samples, and the dimension along which the areas lie."""
    check_kind(y._dtype, "uifc")
    if not y.ndim:
        raise IndexError("expected samples along at least one dimension")
    dim = wrap_dim(dim, y.ndim)
    if isinstance(spacing, Tensor):
        check_kind(spacing._dtype, "uifc")
        x = _along(spacing, y, dim) if spacing.ndim == 1 else spacing
        dim -= y.ndim  # leading dimensions broadcast
        spacing = x.reshape((1,) * (y.ndim - x.ndim) + x._shape).diff(dim=dim)
    elif isinstance(spacing, bool | complex):
        raise RuntimeError(f"dx must be a real number, not {spacing}")
    before, after = _neighbours(y, dim)
    return (before / 2 + after / 2) * spacing, dim


def _declare_integral(name: str, step: str, combine: str) -> None:
    @composite(
        f"{name}.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor",
        f"{name}.dx(Tensor y, *, {step}, int dim=-1) -> Tensor",
        out=False,
    )
    def integral(y: Tensor, spacing: Any, dim: int) -> Any:
        return getattr(aten, combine)(*_trapezoids(y, spacing, dim))


_declare_integral("trapezoid", "Scalar dx=1", "sum")
_declare_integral("trapz", "float dx=1.", "sum")
_declare_integral("cumulative_trapezoid", "Scalar dx=1", "cumsum")


def _slope(y: Tensor, spacing: Any, dim: int, edge_order: int) -> Any:
    """The derivative along `dim` of the parabola through each sample and its neighbours."""
    if y._shape[dim] <= edge_order:
        raise RuntimeError(
            f"edge_order={edge_order} needs more than the {y._shape[dim]} samples along "
            f"dimension {dim}"
        )
    if isinstance(spacing, Tensor) and spacing.ndim:
        steps = _along(spacing, y, dim).diff(dim=dim)
        behind, ahead = _neighbours(steps, dim)
    else:
        steps = behind = ahead = spacing
    secants = y.diff(dim=dim) / steps
    left, right = _neighbours(secants, dim)
    curvature = (right - left) / (behind + ahead)
    first, last = secants.narrow(dim, 0, 1), secants.narrow(dim, -1, 1)
    if edge_order == 2:
        first = first - (curvature * behind).narrow(dim, 0, 1)
        last = last + (curvature * ahead).narrow(dim, -1, 1)
    return aten.cat([first, (left * ahead + right * behind) / (behind + ahead), last], dim)


def _gradient(self: Tensor, spacing: Any, dim: Dims, edge_order: int) -> list[Tensor]:
    if self._dtype in (dtypes.uint8, dtypes.bool):
        raise RuntimeError(f"the differences of {self._dtype} are not supported")
    if edge_order not in (1, 2):
        raise RuntimeError(f"edge_order must be 1 or 2, not {edge_order}")
    listed = range(self.ndim) if dim is None else dim if isinstance(dim, tuple) else (dim,)
    dims = wrap_dims(listed, self.ndim)
    if dims and not self.ndim:
        raise IndexError(f"dimension {dim} was given for a tensor without dimensions")
    if not isinstance(spacing, list | tuple):
        spacing = [1 if spacing is None else spacing] * len(dims)
    if len(spacing) != len(dims):
        raise RuntimeError(
            f"expected a spacing for each of {len(dims)} dimensions, not {len(spacing)}"
        )
    return [_slope(self, step, each, edge_order) for step, each in zip(spacing, dims, strict=True)]


composite(
    *[
        f"gradient.{overload}(Tensor self, *, {arguments}, int edge_order=1) -> Tensor[]"
        for overload, arguments in {
            "scalarint": "Scalar? spacing=None, int? dim=None",
            "scalararray": "Scalar spacing, int[] dim",
            "scalarrayint": "Scalar[] spacing, int? dim=None",
            "scalarrayarray": "Scalar[] spacing, int[] dim",
            "tensorarrayint": "Tensor[] spacing, int? dim=None",
            "tensorarray": "Tensor[] spacing, int[] dim",
        }.items()
    ],
    expose=Expose.FUNCTION,
    out=False,
)(_gradient)
composite(
    "gradient.array(Tensor self, *, int[] dim, int edge_order=1) -> Tensor[]",
    expose=Expose.FUNCTION,
    out=False,
)(lambda self, dim, edge_order: _gradient(self, None, dim, edge_order))
