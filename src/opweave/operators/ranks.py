"""Elements chosen by their place in sorted order: medians, modes and quantiles."""

from __future__ import annotations

from collections.abc import Callable
from math import nan
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels.reduce import widened
from opweave.operators.declare import Spec, composite, primitive
from opweave.operators.declare.reducing import (
    check_kind,
    check_not_empty,
    reduced_count,
    reduced_shape,
    shared_among_ties,
)
from opweave.operators.scans import shifted

_PAIR = "(Tensor values, Tensor indices)"
_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}
_INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


def _chosen(
    self: Tensor, dim: int, keepdim: bool, place: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The values and indices at the `place` that a rule picks in each sorted row."""
    check_not_empty(self._shape, dim)
    shape = reduced_shape(self._shape, dim, keepdim)
    rows = self.movedim(dim, -1) if self.ndim else self.unsqueeze(0)
    ordered, order = rows.detach().sort(stable=True)
    indices = order.gather(-1, place(ordered))
    return rows.gather(-1, indices).view(shape), indices.view(shape)


@composite(
    f"kthvalue(Tensor self, SymInt k, int dim=-1, bool keepdim=False) -> {_PAIR}",
    out="values(values, indices)",
    casts=False,
    apart=("self",),
)
def kthvalue(self: Tensor, k: int, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    check_kind(self._dtype, "uif", NotImplementedError)
    check_not_empty(self._shape, dim)
    length = reduced_count(self._shape, dim)
    if not 1 <= k <= length:
        raise RuntimeError(f"k is out of range: can't select number {k} of {length} elements")
    return _chosen(
        self,
        dim,
        keepdim,
        lambda rows: rows.new_full((*rows._shape[:-1], 1), k - 1, dtype=dtypes.int64),
    )


def _end_of_longest_run(ordered: Tensor) -> Tensor:
    places = aten.arange(ordered._shape[-1], device=ordered.device)
    starts = aten.where(ordered != shifted(ordered, -1, 1, 0), places, 0).cummax(-1)[0]
    lengths: Tensor = places - starts
    return lengths.argmax(-1, True)


@composite(
    f"mode(Tensor self, int dim=-1, bool keepdim=False) -> {_PAIR}",
    out="values(values, indices)",
    casts=False,
)
def mode(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _chosen(self, dim, keepdim, _end_of_longest_run)


def _declare_median(name: str, skips_nan: bool) -> None:
    def middle(ordered: Tensor) -> Any:
        numbers = (ordered == ordered).sum(-1, True)
        place = (numbers - 1).clamp(min=0) // 2
        return place if skips_nan else aten.where(numbers < ordered._shape[-1], numbers, place)

    @composite(
        f"{name}.dim(Tensor self, int dim, bool keepdim=False) -> {_PAIR}",
        out="dim_values(values, indices)",
        casts=False,
    )
    def along(self: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        check_kind(self._dtype, "uif", NotImplementedError)
        return _chosen(self, dim, keepdim, middle)

    @primitive(f"{name}(Tensor self) -> Tensor", casts=False)
    def whole(self: Tensor) -> Spec:
        check_kind(self._dtype, "uif", NotImplementedError)
        if not self.is_floating_point():
            check_not_empty(self._shape, None)
        return Spec((), self._dtype)

    @whole.kernel
    def _(out: Spec, self: Array) -> Any:
        values = widened(self).flatten()
        numbers = np.count_nonzero(values == values)
        if not numbers or (numbers < len(values) and not skips_nan):
            return np.nan
        values.partition((numbers - 1) // 2)
        return values[(numbers - 1) // 2]

    @whole.decomposition
    def _(self: Tensor) -> Any:
        if known(self.numel() == 0):
            return self.new_full((), nan)
        return along.body(self.reshape(-1), 0, False)[0].clone()

    whole.derivatives(self=lambda grad, self, result: shared_among_ties(grad, self, result, None))


def _checked_fractions(self: Tensor, q: Tensor | float) -> Any:
    if self._dtype not in (dtypes.float32, dtypes.float64) or known(self.numel() == 0):
        raise RuntimeError(
            f"expected at least one element of float32 or float64, not size {list(self._shape)} "
            f"of {self._dtype}"
        )
    if not isinstance(q, Tensor):
        if not 0 <= q <= 1:
            raise RuntimeError(f"q must be in the range [0, 1], not {q}")
        return self.new_full((), q)
    if q.ndim > 1 or q._dtype is not self._dtype:
        raise RuntimeError(
            f"q must be a number or a vector of {self._dtype}, not size {list(q._shape)} "
            f"of {q._dtype}"
        )
    aten._assert_async(((q >= 0) & (q <= 1)).all(), "q must be in the range [0, 1]")
    return q


def _declare_quantile(name: str, skips_nan: bool) -> None:
    options = 'int? dim=None, bool keepdim=False, *, str interpolation="linear") -> Tensor'

    @composite(
        f"{name}(Tensor self, Tensor q, {options}", f"{name}.scalar(Tensor self, float q, {options}"
    )
    def quantile(self: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str) -> Any:
        if interpolation not in _INTERPOLATIONS:
            raise RuntimeError(
                f"interpolation must be one of {_INTERPOLATIONS}, not {interpolation!r}"
            )
        q, shape = _checked_fractions(self, q), reduced_shape(self._shape, dim, keepdim)
        rows = self.reshape(-1) if dim is None or not self.ndim else self.movedim(dim, -1)
        ordered, last = rows.sort()[0], rows._shape[-1] - 1
        numbers = (ordered == ordered).sum(-1, True)
        # Past 2 ** 24 elements, float32 can't tell neighbouring ranks apart.
        fractions = q.reshape(-1).to(dtypes.float64 if known(last >= 1 << 24) else q._dtype)
        ranks = fractions * (numbers - 1).clamp(min=0)
        if not skips_nan:
            ranks = aten.where(numbers <= last, last, ranks)
        if interpolation in _ROUNDINGS:
            found = ordered.gather(-1, getattr(ranks, _ROUNDINGS[interpolation])().long())
        else:
            below, above = ranks.floor().long(), ranks.ceil().long()
            weight = 0.5 if interpolation == "midpoint" else (ranks - below).to(self._dtype)
            found = ordered.gather(-1, below).lerp(ordered.gather(-1, above), weight)
        return found.movedim(-1, 0).reshape(*q._shape, *shape) if q.ndim else found.view(shape)


for _prefix in ("", "nan"):
    _declare_median(f"{_prefix}median", skips_nan=bool(_prefix))
    _declare_quantile(f"{_prefix}quantile", skips_nan=bool(_prefix))
