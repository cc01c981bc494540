"""New tensors, random ones included, and numbers read from tensors."""

from __future__ import annotations

from math import log, pi
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import SymFloat
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.native import math
from opweave.onnx.builder import Builder
from opweave.onnx.registry import lowering, rewrite
from opweave.onnx.values import Complex, Value


def _filled(graph: Builder, number: Any) -> Any:
    value, shape = graph.tensor(number, graph.result._dtype), graph.result._shape
    if isinstance(value, Complex):
        return Complex(graph.expand(value.real, shape), graph.expand(value.imag, shape))
    return graph.expand(value, shape) if shape else value


lowering("empty", "empty_like", complex="whole")(lambda graph, *_: _filled(graph, 0))
lowering("full", "full_like", "fill.Scalar", complex="whole")(
    lambda graph, _, number, *options: _filled(graph, number)
)


@lowering("arange.start_step")
def _(graph: Builder, start: Any, end: Any, step: Any, *_: Any) -> Any:
    steps = graph.arange(graph.result._shape[0])
    if graph.result._dtype.kind == "f" and any(
        isinstance(x, float | SymFloat) for x in (start, step)
    ):
        steps = steps.to(dtypes.float64)
    steps = steps if type(step) is int and step == 1 else steps * step
    return steps if type(start) is int and start == 0 else steps + start


@lowering("_local_scalar_dense")
def _(graph: Builder, x: Value) -> Any:
    return graph.reshape(x, ()) if x.ndim else x


def _drawn(graph: Builder, op_type: str = "RandomUniformLike", dtype: Any = None) -> Any:
    """Standard draws with the result's sizes. The runtime has its own generator."""
    dtype = dtype or (dtypes.float64 if graph.result._dtype.itemsize == 8 else dtypes.float32)
    return graph.op(op_type, graph.expand(graph.constant(0, dtype), graph.result._shape))


def _normal(graph: Builder, mean: Any, deviation: Any) -> Any:
    if isinstance(deviation, Value):
        deviation = graph.checked(deviation, deviation >= 0, "std can't be negative")
    return _drawn(graph, "RandomNormalLike") * deviation + mean


def _bernoulli(graph: Builder, chance: Value) -> Any:
    holds = (chance >= 0) & (chance <= 1)
    return _drawn(graph) < graph.checked(chance, holds, "probabilities are from 0 to 1")


_DRAWS = {
    "uniform": lambda g, low, high: _drawn(g) * (high - low) + low,
    "normal.default": _normal,
    "normal_functional": _normal,
    "log_normal": lambda g, mean, deviation: math.exp(_normal(g, mean, deviation)),
    "bernoulli.float": lambda g, chance: _drawn(g) < chance,
    "bernoulli.Tensor": _bernoulli,
    "exponential": lambda g, rate: math.log1p(-_drawn(g)) / -rate,
    "cauchy": lambda g, median, width: math.tan((_drawn(g) - 0.5) * pi) * width + median,
    "geometric": lambda g, chance: math.floor(math.log1p(-_drawn(g)) / log(1 - chance)) + 1,
}
for _name, _draw in _DRAWS.items():
    lowering(_name)(lambda graph, _, *options, draw=_draw: draw(graph, *options[:-1]))
lowering("normal.Tensor_Tensor", "normal.float_Tensor")(
    lambda graph, mean, deviation, _: _normal(graph, mean, deviation)
)


@lowering(
    "random.from", when=lambda x, low, high, _: high is not None and not known(high - low > 2**62)
)
def _(graph: Builder, x: Value, low: int, high: int, _: Any) -> Any:
    # One float would leave gaps in a wide range.
    first, second = (_drawn(graph, dtype=dtypes.float64) * 2**31 for _ in range(2))
    bits = first.to(dtypes.int64) * 2**31 + second.to(dtypes.int64)
    return bits % (high - low) + low


@lowering("dropout", when=lambda x, chance, train: train and 0 < chance < 1)
def dropout(graph: Builder, x: Value, chance: float, _: bool = True) -> Any:
    return graph.op("Dropout", x, graph.constant(chance, dtypes.float32), graph.constant(True))


@rewrite("randperm.generator")
def _(count: int, generator: Any, dtype: Any, *_: Any) -> Any:
    return aten.rand([count], dtype=dtypes.float64).argsort().to(dtype or dtypes.int64)


@rewrite("multinomial")
def _(weights: Tensor, count: int, replacement: bool, _: Any) -> Any:
    is_valid = ((weights >= 0) & weights.isfinite()).all() & (weights > 0).any(-1).all()
    aten._assert_async(is_valid, "weights must be finite, not negative, and not all zero")
    if not replacement:
        # The winners of a race in which each finishes after an exponential time.
        return (weights / aten.empty_like(weights).exponential_()).topk(count)[1]
    totals = weights.cumsum(-1)
    draws = aten.rand([*weights._shape[:-1], count], dtype=totals._dtype) * totals[..., -1:]
    return aten.searchsorted(totals, draws, right=True).clamp(max=weights._shape[-1] - 1)
