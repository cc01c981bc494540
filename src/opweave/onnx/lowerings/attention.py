"""Scaled dot-product attention."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from math import copysign, inf, sqrt
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.symbolic import Symbolic, sym_max, sym_sqrt
from opweave.core.symbolic import statically_known_true as known
from opweave.native import math
from opweave.onnx.builder import Builder, compact
from opweave.onnx.lowerings.creation import dropout
from opweave.onnx.lowerings.shapes import is_same
from opweave.onnx.registry import lowering
from opweave.onnx.values import Value

# Norms that are spelled out divide by a root.
_NORMS = ("LayerNormalization", "RMSNormalization", "Sqrt")


def _repeat_heads(graph: Builder, shared: Value, heads: int) -> Any:
    *batch, own, length, features = shared.shape
    if known(own == heads):
        return shared
    repeated = graph.expand(graph.unsqueeze(shared, shared.ndim - 2), (heads // own, 1, 1))
    return graph.reshape(repeated, (*batch, heads, length, features))


def _causal(graph: Builder, rows: int, columns: int) -> Any:
    return graph.unsqueeze(graph.arange(rows), 1) >= graph.arange(columns)


def _bias(graph: Builder, mask: Value, causal: Any, dtype: dtypes.dtype) -> tuple[Any, Any]:
    """What to add to the scores, and a factor that zeroes the rows with nothing to attend to.

    Such rows get no bias, so that they hold no NaN. All layers with one mask share these nodes.
    """
    zero, hidden = graph.constant(0, dtype), graph.constant(-inf, dtype)
    is_bool = mask.dtype is dtypes.bool
    if mask.constant is not None and causal is None:
        values = np.atleast_1d(compact(mask.constant))
        if np.all(values if is_bool else values == 0):
            return None, None
        if np.any(values if is_bool else values != -inf, -1).all():
            return math.where(mask, zero, hidden) if is_bool else mask.to(dtype), None
    rank = mask.ndim if causal is None else max(mask.ndim, 2)
    bias = math.where(mask, zero, hidden) if is_bool else mask.to(dtype)
    bias = bias if causal is None else math.where(causal, bias, hidden)
    attends = graph.reduce("ReduceMax", (bias != hidden).to(dtypes.int32), range(rank)[-1:], True)
    return math.where(attends > 0, bias, zero), attends.to(dtype)


def _fits_operator(query: Value, key: Value, value: Value, enable_gqa: bool, scale: Any) -> bool:
    return (
        query.ndim == key.ndim == value.ndim == 4
        and is_same(key.shape[:2], value.shape[:2])
        and is_same(query.shape[: 2 - enable_gqa], key.shape[: 2 - enable_gqa])
        and (scale is None or (not isinstance(scale, Symbolic) and scale > 0))
        and not known(key.shape[2] == 0)
        and query.dtype is not dtypes.float64
    )


def _scores(graph: Builder, query: Value, transposed_key: Value, scale: Any) -> Any:
    if scale is None:
        scale = 1 / sym_sqrt(sym_max(query.shape[-1], 1))
    if isinstance(scale, Symbolic):
        return graph.op("MatMul", query * scale, transposed_key)
    # Each factor takes half of the scale, which keeps 16-bit products from overflowing.
    root = sqrt(abs(scale))
    return graph.op("MatMul", query * copysign(root, scale), transposed_key * root)


def _follows_a_norm(value: Value) -> bool:
    """Then it stays far from infinity, and a search for that would cost a transformer 1 to 3%."""
    pending, seen = deque([value]), set()
    while pending:
        if (node := pending.popleft().node) is not None and node not in seen:
            if node.op_type in _NORMS:
                return True
            seen.add(node)
            pending += (each for each in node.inputs if each is not None)
    return False


@lowering("scaled_dot_product_attention")
def attend(
    graph: Builder, query: Value, key: Value, value: Value, mask: Value | None, *options: Any
) -> Any:
    dropout_p, is_causal, scale, enable_gqa = options
    sizes, bias, attends = (query.shape[-2], key.shape[-2]), None, None
    if mask is not None:
        bias, attends = _bias(
            graph, mask, _causal(graph, *sizes) if is_causal else None, query.dtype
        )
    elif is_causal:
        bias = math.where(_causal(graph, *sizes), query.like(0), -inf)

    def spelled_out(weigh: Callable[[Value], Value]) -> Any:
        keys, values = key, value
        if enable_gqa:
            keys, values = (_repeat_heads(graph, each, query.shape[-3]) for each in (key, value))
        keys = graph.transpose(keys, [*range(key.ndim - 2), key.ndim - 1, key.ndim - 2])
        weights = weigh(_scores(graph, query, keys, scale))
        if dropout_p:
            weights = dropout(graph, weights, dropout_p) if dropout_p < 1 else weights * 0
        return graph.op("MatMul", weights, values)

    softmax, last = partial(graph.op, "Softmax", axis=-1), max(query.ndim, key.ndim) - 1
    if graph.opset >= 23 and not dropout_p and _fits_operator(query, key, value, enable_gqa, scale):
        # Runtimes disagree on where the triangle of other sizes lies.
        is_square = is_causal and mask is None and known(sizes[0] == sizes[1])
        masks = [] if bias is None or is_square else [graph.expand(bias, sizes)]
        attributes: Any = {} if scale is None else {"scale": float(scale)}
        out = graph.op(
            "Attention", query, key, value, *masks, is_causal=int(is_square), **attributes
        )
    else:
        out = spelled_out(lambda scores: softmax(scores if bias is None else scores + bias))

    def by_choosing(scores: Value) -> Any:
        scores = scores if mask is None or bias is None else scores + bias
        scores = math.where(_causal(graph, *sizes), scores, -inf) if is_causal else scores
        attends = graph.reduce("ReduceMax", (scores != -inf).to(dtypes.int32), [last], True)
        return math.where(attends > 0, softmax(scores), 0)

    # A row of -inf must give zeros, and adding a causal bias does not hide a later key that is not
    # finite. Choosing does both, more slowly.
    if (is_causal and mask is None) or not (_follows_a_norm(query) and _follows_a_norm(key)):
        is_finite, quick = graph.has_finite("ReduceSum", out), out
        out = graph.branch(is_finite, lambda: [quick], lambda: [spelled_out(by_choosing)])[0]
    return out if attends is None else out * attends
