"""Scaled dot-product attention in memory linear in the lengths.

Arrays are [batch, heads, length, features] with any strides. The keys and values may have fewer
heads than the queries, each serving a run of neighbouring ones.
A mask is boolean (True keeps) or additive, and broadcasts to [batch, heads, queries, keys].
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.kernels.attention.backward import backward_kernel
from opweave.kernels.attention.decode import decode_kernel
from opweave.kernels.attention.forward import forward_kernel
from opweave.kernels.memory import empty
from opweave.kernels.rows import compute_dtype

_MOST_DECODED_QUERIES = 8


def _empty_like(model: np.ndarray, features: int) -> np.ndarray:
    """An array whose heads and positions lie in memory in the order that the model's do."""
    batch, heads, length, _ = model.shape
    if model.strides[1] < model.strides[2]:
        return empty((batch, length, heads, features), model.dtype).swapaxes(1, 2)
    return empty((batch, heads, length, features), model.dtype)


def forward_family(query: Any, key: Any, value: Any) -> Any:
    """The family of kernels that suits these arrays. It reads no element."""
    decodes = (
        query.shape[2] <= _MOST_DECODED_QUERIES
        and key.strides[3] == value.strides[3] == query.dtype.itemsize
    )
    return decode_kernel if decodes else forward_kernel


def attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    mask: np.ndarray | None,
    causal: bool,
    scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The output, and the logsumexp of each query's scores. A query with no key gets zeros."""
    dtype = query.dtype
    out = _empty_like(query, value.shape[3])
    logsumexp = np.empty(query.shape[:3], compute_dtype(dtype))
    if not logsumexp.size:
        return out, logsumexp
    family = forward_family(query, key, value)
    if mask is None:
        family(dtype, None)(query, key, value, causal, scale, out, logsumexp)
    else:
        family(dtype, mask.dtype)(query, key, value, mask, causal, scale, out, logsumexp)
    return out, logsumexp


def attention_backward(
    grad: np.ndarray,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    mask: np.ndarray | None,
    causal: bool,
    scale: float,
    out: np.ndarray,
    logsumexp: np.ndarray,
) -> list[np.ndarray]:
    """The gradients of the query, key and value, given that of `attention`'s output."""
    operands = (query, key, value) if mask is None else (query, key, value, mask)
    results = [_empty_like(operand, operand.shape[3]) for operand in operands[:3]]
    run = backward_kernel(query.dtype, None if mask is None else mask.dtype)
    run(*operands, causal, scale, out, logsumexp, grad, *results)
    return results
