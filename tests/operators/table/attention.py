import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

QKV = T(2, 2, 6, 4), T(2, 2, 5, 4), T(2, 2, 5, 3)
ONE_ROW_HIDDEN = T(values=np.tri(6, 5, -1), dtype=torch.bool)
CALLS = [
    call(*QKV),
    call(*QKV, is_causal=True, scale=0.2),
    call(*QKV, ONE_ROW_HIDDEN),
    call(T(1, 4, 2, 4), T(1, 2, 5, 4), T(1, 2, 5, 4), enable_gqa=True),
    call(T(6, 1, 4), T(3, 5, 4), T(2, 5, 4), enable_gqa=True),
    call(T(3, 4), T(5, 4), T(5, 2), T(3, 1, dtype=torch.bool)),
    call(T(2, 1, 2, 3, 4), T(3, 1, 5, 4), T(5, 2), T(3, 1, 1, 5, dtype=torch.bool)),
    call(T(2, 2, 3, 4), T(2, 2, 0, 4), T(2, 2, 0, 3)),
    call(T(0, 3, 4), T(0, 5, 4), T(0, 5, 3)),
    call(T(3, 0), T(5, 0), T(5, 3)),
    call(*QKV, T(2, 1, 6, 5)),
    call(*QKV, dropout_p=1.0),
]
ERRORS = [
    (RuntimeError, call(T(4), T(4), T(4))),
    (RuntimeError, call(T(3, 4), T(5, 3), T(5, 3))),
    (RuntimeError, call(T(3, 4), T(5, 4), T(6, 4))),
    (RuntimeError, call(T(3, 4), T(5, 4, dtype=torch.float64), T(5, 4))),
    (RuntimeError, call(*QKV, T(6, 5, dtype=torch.int64))),
    (RuntimeError, call(*QKV, T(3, 2, 2, 6, 5))),
    (RuntimeError, call(*QKV, dropout_p=1.5)),
    (RuntimeError, call(T(2, 4, 6, 4), *QKV[1:])),
    (RuntimeError, call(T(2, 3, 6, 4), *QKV[1:], enable_gqa=True)),
    (RuntimeError, call(T(1, 6, 3, 5), T(1, 0, 3, 5), T(1, 2, 3, 5), enable_gqa=True)),
    (RuntimeError, call(T(1, 6, 3, 5), T(1, 0, 3, 5), T(1, 0, 3, 5), enable_gqa=True)),
]


def with_weights(q, k, v, mask=0, dropout_p=0, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (each.repeat(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (scale or max(q.shape[-1], 1) ** -0.5)
    weights = np.exp(scores) * mask if np.asarray(mask).dtype == bool else np.exp(scores + mask)
    if is_causal:
        weights = np.tril(weights)
    weights = np.nan_to_num(weights / weights.sum(-1, keepdims=True)) * (dropout_p < 1)
    return weights @ v, weights


ENTRIES = [
    Entry(
        "ops.aten.scaled_dot_product_attention",
        lambda *args, **kwargs: with_weights(*args, **kwargs)[0],
        CALLS,
        errors=ERRORS,
    ),
    Entry("_scaled_dot_product_attention_math", with_weights, CALLS, errors=ERRORS, orders=1),
]
