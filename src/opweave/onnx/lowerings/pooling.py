"""Pooling. What ONNX's operators can't do, such as adaptive windows, is gathered and reduced."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import inf, nan, prod
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.core.type_info import iinfo
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.lowerings.layers import per_axis
from opweave.onnx.lowerings.sums import LONGEST_ROW, average
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Value

# Along one axis, with a row for each result: the positions it reads, and which of them exist.
Windows = tuple[Tensor, Tensor]


def _window(
    rank: int, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)
) -> list[list[int]]:
    return [per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)]


def _attributes(rank: int, *options: Any) -> dict[str, Any]:
    kernel, stride, padding, _ = _window(rank, *options)
    return {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}


def _is_plain_maximum(rank: int, x: Tensor, *options: Any) -> bool:
    # With `ceil_mode`, runtimes differ on a last window that would start in the padding.
    axes = list(zip(*_window(rank, *options[:4]), strict=True))
    starts_inside = all(step + pad <= (size - 1) * gap + 1 for size, step, pad, gap in axes)
    return x.ndim == rank + 2 and x._dtype.kind == "f" and (starts_inside or not options[4])


def _maximum(rank: int, graph: Builder, x: Value, *options: Any) -> Any:
    """Runtimes skip NaN, and start from the lowest finite number."""
    window, dilations = _attributes(rank, *options[:3]), per_axis(options[3], rank)
    pool = partial(graph.op, "MaxPool", **window, dilations=dilations, ceil_mode=int(options[4]))
    is_rectified = x.node is not None and x.node.op_type == "Relu"
    if is_rectified and max(dilations) == 1 and x.dtype is not dtypes.float64:
        # Its means are NaN or at least 0. A branch would cost the runtime its blocked layout.
        means = graph.op("AveragePool", x, **window, ceil_mode=int(options[4]))
        return pool(x) + graph.op("Relu", -means)

    def carefully() -> list[Value]:
        has_nan, has_number = (pool(x.like(each)) > 0 for each in (math.isnan(x), x > -inf))
        return [math.where(has_nan, nan, math.where(has_number, pool(x), -inf))]

    return graph.branch(graph.has_finite("ReduceSum", x), lambda: [pool(x)], carefully)[0]


def _is_plain_mean(rank: int, x: Tensor, *options: Any) -> bool:
    is_short = known(prod(per_axis(options[0], rank)) <= LONGEST_ROW)
    is_simple = x.ndim == rank + 2 and not options[3] and options[5] is None
    return is_short and is_simple and x._dtype.kind == "f" and x._dtype is not dtypes.float64


def _mean(rank: int, graph: Builder, x: Value, *options: Any) -> Any:
    attributes = _attributes(rank, *options[:3])
    return graph.op("AveragePool", x, count_include_pad=int(options[4]), **attributes)


def _sliding(
    size: int, count: int, kernel: int, stride: int, padding: int, dilation: int
) -> Windows:
    places = aten.arange(count).unsqueeze(1) * stride + (aten.arange(kernel) * dilation - padding)
    return places, (places >= 0) & (places < size)


def _adaptive(size: int, count: int) -> Windows:
    steps = aten.arange(count).unsqueeze(1)
    places = steps * size // count + aten.arange((size + count - 1) // count + 1)
    return places, places * count < (steps + 1) * size


def _sums(self: Tensor, axes: Sequence[Windows], counts: Sequence[Any], divisor: Any = 1) -> Any:
    """Each window's sum, divided by `divisor` and by its count along each axis."""
    total = self.to(dtypes.accumulator(self._dtype))
    for dim, (places, exists), count in zip(
        range(self.ndim - len(axes), self.ndim), axes, counts, strict=True
    ):
        across = (None,) * (self.ndim - 1 - dim)
        taken = aten.index(total, [*[None] * dim, aten.where(exists, places, 0)])
        total = aten.where(exists[..., *across], taken, 0).sum(dim + 1)
        divisor = divisor * count[..., *across] if isinstance(count, Tensor) else divisor * count
    mode = None if self._dtype.kind == "f" else "trunc"
    return aten.div(total, divisor, rounding_mode=mode).to(self._dtype)


def _maxima(self: Tensor, axes: Sequence[Windows]) -> Any:
    rank = len(axes)
    places, exists = aten.zeros((), dtype=dtypes.int64), aten.ones((), dtype=dtypes.bool)
    for axis, (size, (positions, inside)) in enumerate(zip(self._shape[-rank:], axes, strict=True)):
        # The results' axes come first, and then those of their windows.
        key = [slice(None) if dim % rank == axis else None for dim in range(2 * rank)]
        places, exists = places * size + positions[*key], exists & inside[*key]
    places, exists = aten.where(exists, places, 0).flatten(rank), exists.flatten(rank)
    lowest = -inf if self._dtype.kind == "f" else iinfo(self._dtype).min
    taken = aten.where(exists, self.flatten(-rank)[..., places], lowest)
    # The last NaN wins, or else the first of the largest that are not padding.
    values, steps = taken.amax(-1, True), aten.arange(taken._shape[-1])
    ranks = aten.where(taken.isnan(), steps + 2, (exists & (taken == values)).long())
    best = ranks.argmax(-1, keepdim=True)
    return values.squeeze(-1), places.expand(taken._shape).gather(-1, best).squeeze(-1)


def _slid(name: str, rank: int, self: Tensor, options: Sequence[Any], count: int) -> list[Windows]:
    op = getattr(aten, name).default
    counts = op.declaration.result_shapes(op, (self, *options))[0][-rank:]
    rows = zip(self._shape[-rank:], counts, *_window(rank, *options[:count]), strict=True)
    return [_sliding(*row) for row in rows]


def _general_maximum(rank: int, self: Tensor, *options: Any) -> Any:
    return _maxima(self, _slid(f"max_pool{rank}d_with_indices", rank, self, options, 4))


def _general_mean(rank: int, self: Tensor, *options: Any) -> Any:
    axes, (counts_padding, divisor) = _slid(f"avg_pool{rank}d", rank, self, options, 3), options[4:]
    if divisor is not None:
        return _sums(self, axes, [1] * rank, divisor)
    rows = zip(axes, self._shape[-rank:], per_axis(options[2], rank), strict=True)
    counted = [
        places < size + pad if counts_padding else exists for (places, exists), size, pad in rows
    ]
    return _sums(self, axes, [each.sum(1) for each in counted])


def _adapted(rank: int, self: Tensor, counts: Shape) -> list[Windows]:
    return [_adaptive(*pair) for pair in zip(self._shape[-rank:], counts, strict=True)]


def _adaptive_mean(rank: int, self: Tensor, counts: Shape) -> Any:
    sizes = self._shape[-rank:]
    if known(prod(counts) == 1):
        return self.mean(list(range(-rank, 0)), keepdim=True)
    if all(
        type(n) is type(m) is int and m and n % m == 0 for n, m in zip(sizes, counts, strict=True)
    ):
        kernel = [n // m for n, m in zip(sizes, counts, strict=True)]
        return getattr(aten, f"avg_pool{rank}d")(self, kernel)
    axes = _adapted(rank, self, counts)
    return _sums(self, axes, [exists.sum(1) for _, exists in axes])


def _adaptive_maximum(rank: int, self: Tensor, counts: Shape) -> Any:
    return _maxima(self, _adapted(rank, self, counts))


def _is_global(rank: int, x: Tensor, counts: Shape) -> bool:
    return x.ndim == rank + 2 and x._dtype is not dtypes.float64 and known(prod(counts) == 1)


def _global_mean(graph: Builder, x: Value, _: Shape) -> Any:
    # Outside the branch, where runtimes keep it in their blocked layout.
    pooled, count = graph.op("GlobalAveragePool", x), prod(x.shape[2:])
    return graph.branch(
        count <= LONGEST_ROW,
        lambda: [pooled],
        lambda: [average(graph, x, x.shape, range(2, x.ndim))],
    )[0]


for _rank in (2, 3):
    lowering(f"max_pool{_rank}d", when=partial(_is_plain_maximum, _rank))(partial(_maximum, _rank))
    lowering(f"avg_pool{_rank}d", when=partial(_is_plain_mean, _rank))(partial(_mean, _rank))
    lowering(f"adaptive_avg_pool{_rank}d", when=partial(_is_global, _rank))(_global_mean)
    rewrite(f"max_pool{_rank}d_with_indices")(partial(_general_maximum, _rank))
    rewrite(f"avg_pool{_rank}d")(partial(_general_mean, _rank))
    rewrite(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_mean, _rank))
    rewrite(f"adaptive_max_pool{_rank}d")(partial(_adaptive_maximum, _rank))
