"""Interpolation and grid sampling.

`Resize` serves where runtimes agree with eager results. Elsewhere the weights are spelled out.
"""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic import sym_max, sym_min
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Value


def _fits_operator(mode: str, x: Tensor, sizes: Shape, *options: Any) -> bool:
    rows = list(zip(x._shape[2:], sizes, options[-len(sizes) :], strict=True))
    is_exact = all(
        not f or known(new == old * (int(f) if f % 1 == 0 else f)) for old, new, f in rows
    )
    if mode.startswith("nearest"):
        # At other ratios, a runtime's rounding may pick another neighbour.
        return is_exact and all(
            any(known(new == old * n) for n in (1, 2, 4, 8)) for old, new, _ in rows
        )
    return x._dtype is dtypes.float32 and (is_exact or options[0])


def _resize(mode: str, graph: Builder, x: Value, sizes: Shape, *options: Any) -> Any:
    if mode.startswith("nearest"):
        places, attributes = "asymmetric", {"mode": "nearest", "nearest_mode": "floor"}
    else:
        places, attributes = "align_corners" if options[0] else "half_pixel", {"mode": mode}
    shape = graph.ints(graph.result._shape)

    def resize(values: Value) -> Any:
        options: Any = {"coordinate_transformation_mode": places, **attributes}
        return graph.op("Resize", values, None, None, shape, **options)

    def by_parts() -> list[Value]:
        """An infinity or a NaN must not spread to where its weight is 0."""
        result = resize(math.where(abs(x) < inf, x, 0))
        for sign in (1, -1):
            is_reached = resize(x.like(~(x * sign < inf))) > 0
            result = result + math.where(is_reached, x.like(sign * inf), 0)
        return [result]

    if mode != "linear":
        return resize(x)
    return graph.branch(graph.has_finite("ReduceSum", x), lambda: [resize(x)], by_parts)[0]


def _filter(mode: str, distance: Tensor, sharpness: float) -> Any:
    if mode == "linear":
        return (1 - distance).clamp(min=0)
    if mode == "lanczos":
        return distance.sinc() * (distance / 3).sinc() * (distance < 3)
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = sharpness * (distance - 1) * (distance - 2) ** 2
    return aten.where(distance < 1, near, aten.where(distance < 2, far, 0))


def _resized_rows(
    x: Tensor, mode: str, antialias: bool, corners: bool, new: int, factor: Any
) -> Any:
    """`x` resized along its last dimension."""
    old, dtype = x._shape[-1], x._dtype if x._dtype is dtypes.float64 else dtypes.float32
    span, count = ((old - 1) * sym_min(new - 1, 1), sym_max(new - 1, 1)) if corners else (old, new)
    pace = aten.full((), span, dtype=dtype) / count
    if factor and not corners:
        # Most modes ignore the factor where the size stays, and "nearest" where it doubles too.
        growth = aten.full((), new - old, dtype=dtypes.int64)
        ignores = (growth == 0) & (antialias or mode in ("nearest", "linear"))
        pace = aten.where(ignores | (growth == old) & (mode == "nearest"), pace, 1 / factor)
    steps = aten.arange(new, dtype=dtype)
    if mode.startswith("nearest"):
        places = (steps + 0.5 * (mode == "nearest-exact")) * pace
        return x.index_select(-1, places.long().clamp(max=old - 1))
    radius = {"linear": 1, "cubic": 2, "lanczos": 3}[mode]
    if antialias:
        centres, stretch = (steps.unsqueeze(1) + 0.5) * pace, pace.clamp(min=1)
        most = sym_max(old // sym_max(new - 1, 1) + 1, int(1 / factor) + 1 if factor else 1)
        first = (centres - radius * stretch + 0.5).floor().clamp(min=0)
        taps = first + aten.arange(2 * radius * most + 1)
        weights = _filter(mode, (taps + 0.5 - centres).abs() / stretch, -0.5) * (taps < old)
        weights = weights / weights.sum(1, True)
    else:
        places = steps * pace if corners else (steps + 0.5) * pace - 0.5
        places = places.clamp(min=0) if mode == "linear" else places
        taps = places.floor().unsqueeze(1) + aten.arange(1 - radius, radius + 1)
        weights = _filter(mode, (taps - places.unsqueeze(1)).abs(), -0.75)
    # An unused tap must not spread an infinity or a NaN.
    return (aten.where(weights == 0, 0, x[..., taps.long().clamp(0, old - 1)]) * weights).sum(-1)


def _resized(mode: str, antialias: bool, self: Tensor, sizes: Shape, *options: Any) -> Any:
    blends = not mode.startswith("nearest")
    if blends and self._dtype.kind != "f":
        return NotImplemented
    x = self.to(dtypes.accumulator(self._dtype)) if blends else self
    for dim, (size, factor) in enumerate(zip(sizes, options[blends:], strict=True), 2):
        x = _resized_rows(
            x.transpose(dim, -1), mode, antialias, blends and options[0], size, factor
        )
        x = x.transpose(dim, -1)
    return x.to(self._dtype).contiguous()


_MODES = {"upsample_bicubic2d": "cubic"}
for _rank, _prefix in enumerate(("", "bi", "tri"), 1):
    _MODES[f"upsample_nearest{_rank}d"] = "nearest"
    _MODES[f"_upsample_nearest_exact{_rank}d"] = "nearest-exact"
    _MODES[f"upsample_{_prefix}linear{_rank}d"] = "linear"
for _name, _mode in _MODES.items():
    _fits = partial(_fits_operator, _mode)
    if _name != "upsample_linear1d":  # runtimes blend the channels of a 3D tensor too
        lowering(f"{_name}.default", when=_fits)(partial(_resize, _mode))
    rewrite(f"{_name}.default")(partial(_resized, _mode, False))
for _name, _mode in (("bilinear", "linear"), ("bicubic", "cubic"), ("lanczos", "lanczos")):
    rewrite(f"_upsample_{_name}2d_aa.default")(partial(_resized, _mode, True))


@lowering(
    "grid_sampler_2d",
    since=16,
    when=lambda x, grid, mode, *_: mode == 0 and x._dtype is dtypes.float32,
)
def _(graph: Builder, x: Value, grid: Value, _: int, padding: int, align_corners: bool) -> Any:
    # Runtimes convert far coordinates to integers that overflow. From 3 on, all are outside.
    sampled = graph.op(
        "GridSample",
        x,
        grid if padding == 2 else math.clamp(grid, -3, 3),
        mode="linear" if graph.opset >= 20 else "bilinear",
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(align_corners),
    )
    if padding:
        return sampled
    return sampled + graph.unsqueeze(graph.reduce("ReduceSum", grid * 0, [3], False), 1)  # NaN or 0
