"""The lowerings that opset 14 added or changed, as a `Function.symbolic` can call them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core import dtypes
from opweave.onnx.functions import GraphContext, Operand
from opweave.onnx.lowerings import attention, layers, quantized
from opweave.onnx.lowerings.shapes import is_same
from opweave.onnx.values import Value


def _shaped(operand: Operand) -> Value:
    """The value of an operand whose sizes a lowering will read."""
    graph, value = operand.value.graph, operand.value
    if operand.sizes is None:
        raise NotImplementedError("the rank of an operand is not known: state it with setType")
    sizes = [graph.env.create_unbacked_size() if x is None else x for x in operand.sizes]
    graph.note_shape(value, sizes)
    return value


def hardswish(g: GraphContext, self: Operand) -> Operand:
    return Operand(g.graph.op("HardSwish", self.value), self.sizes)


def quantized_hardswish(
    g: GraphContext, x: Operand, op_scale: float, op_zero_point: int
) -> Operand:
    scale, zero_point = (getattr(each, "value", each) for each in (op_scale, op_zero_point))
    if (node := x.value.node) is not None and node.op_type == "QuantizeLinear":
        x.value.quantizer = *node.inputs[1:], node.attributes.get("axis")
    return Operand(quantized.hardswish(g.graph, x.value, scale, zero_point), x.sizes)


def _triangle(g: GraphContext, self: Operand, diagonal: Operand | int, upper: int) -> Operand:
    offset = g.graph.tensor(getattr(diagonal, "value", diagonal), dtypes.int64)
    return Operand(g.graph.op("Trilu", self.value, offset, upper=upper), self.sizes)


def tril(g: GraphContext, self: Operand, diagonal: Operand | int, out: None = None) -> Operand:  # noqa: ARG001
    return _triangle(g, self, diagonal, 0)


def triu(g: GraphContext, self: Operand, diagonal: Operand | int, out: None = None) -> Operand:  # noqa: ARG001
    return _triangle(g, self, diagonal, 1)


def reshape(g: GraphContext, self: Operand, shape: Operand | Sequence[int]) -> Operand:
    """A 0 in `shape` keeps the input's size."""
    sizes = shape if isinstance(shape, Operand) else Operand(g.graph.ints(shape), (len(shape),))
    result: Operand = g.op("Reshape", self, sizes, allowzero_i=0)
    return result


def batch_norm(
    g: GraphContext,
    input: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Operand:
    """Without running statistics, it uses those of the batch."""
    x, given = _shaped(input), (weight, bias, running_mean, running_var)
    values: list[Any] = [None if each is None else _shaped(each) for each in given]
    if running_mean is None or running_var is None:
        values[2:] = (layers.or_filled(g.graph, None, n, x, x.shape[1:2]) for n in (0, 1))
        training = True
    result = layers.batch_norm(g.graph, x, *values, training, momentum, eps, cudnn_enabled)
    return Operand(x.like(result), input.sizes)


def scaled_dot_product_attention(
    g: GraphContext,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Operand:
    if attn_mask is not None and attn_mask.value.dtype.kind not in "bf":
        raise ValueError(f"attn_mask must hold bools or floats, not {attn_mask.value.dtype}")
    q, k, v = map(_shaped, (query, key, value))
    mask = None if attn_mask is None else _shaped(attn_mask)
    options = dropout_p, is_causal, scale, enable_gqa
    # The sizes of a batch that is broadcast are left to `forward`.
    is_plain = is_same(q.shape[:-2], k.shape[:-2]) and is_same(k.shape[:-2], v.shape[:-2])
    sizes = [*query.sizes[:-1], value.sizes[-1]] if is_plain else None  # type: ignore[index]
    return Operand(attention.attend(g.graph, q, k, v, mask, *options), sizes)
