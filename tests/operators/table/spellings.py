"""Operators that are other spellings or ranks of those in the other families."""

import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

WIDE = (torch.float32, torch.float64)
PADS = {"reflection": "reflect", "replication": "edge"}
SYMMETRIC = [[4.0, 1.0], [1.0, 3.0]]


def entry(name, reference, *calls, **options):
    return Entry(f"ops.aten.{name}", reference, list(calls), WIDE, **options)


def padded(kind, rank):
    def reference(x, widths):
        return np.pad(x, [(0, 0), (0, 0), *[(1, 2)] * rank], PADS[kind])

    return entry(f"{kind}_pad{rank}d", reference, call(T(1, 2, *[3] * rank), [1, 2] * rank))


def doubled(name, rank):
    def reference(x, size):
        return np.kron(x, np.ones([2] * rank))

    return entry(f"{name}{rank}d", reference, call(T(1, 2, *[2] * rank), [4] * rank))


def recurrent(name, activation):
    def reference(x, hx, weights, *options):
        states = [hx[0]]
        for step in x:
            states.append(activation(step @ weights[0].T + states[-1] @ weights[1].T))
        return np.stack(states[1:]), states[-1][None]

    operands = T(2, 1, 3), T(1, 1, 2), [T(2, 3), T(2, 2)]
    return entry(name, reference, call(*operands, False, 1, 0.0, False, False, False))


def normalised(x, weight, bias, mean, variance, training, momentum, eps):
    scale = 1 / np.sqrt(x.var(0) + eps)
    return (x - x.mean(0)) * scale * weight + bias, x.mean(0), scale


def pooled(x, *options):
    rows = x.reshape(*x.shape[:2], -1)
    shape = (*x.shape[:2], *[1] * (x.ndim - 2))
    return rows.max(-1).reshape(shape), rows.argmax(-1).reshape(shape)


def places(*values):
    return T(values=list(values), dtype=torch.int64)


ENTRIES = [
    *(padded(kind, rank) for kind in PADS for rank in (1, 2, 3)),
    doubled("upsample_nearest", 3),
    *(doubled("_upsample_nearest_exact", rank) for rank in (1, 2)),
    recurrent("rnn_tanh", np.tanh),
    recurrent("rnn_relu", lambda x: np.maximum(x, 0)),
    entry(
        "native_batch_norm",
        normalised,
        call(T(5, 2), T(2), T(2), None, None, True, 0.1, 1e-5),
        orders=0,
    ),
    entry("max_pool1d_with_indices", pooled, call(T(1, 2, 3), [3])),
    entry(
        "fractional_max_pool3d",
        pooled,
        call(T(1, 1, 3, 3, 3), [3] * 3, [1] * 3, T(1, 1, 3, low=0, high=1, grad=False)),
    ),
    entry(
        "max_unpool3d",
        lambda x, *rest: np.array([0, x.item()]).reshape(1, 1, 1, 1, 2),
        call(T(1, 1, 1, 1, 1), places([[[[1]]]]), [1, 1, 2], [1, 1, 1], [0, 0, 0]),
    ),
    entry("frobenius_norm", lambda x, dim: np.linalg.norm(x, axis=dim), call(T(2, 3), (0, 1))),
    entry("nuclear_norm", lambda x: np.linalg.norm(x, "nuc"), call(T(2, 3))),
    entry(
        "linalg_ldl_factor",
        lambda x: (np.array([[4, 0], [0.25, 2.75]]), np.array([1, 2])),
        call(T(values=SYMMETRIC)),
        orders=0,
    ),
    entry(
        "linalg_ldl_solve",
        lambda factors, pivots, b: np.linalg.solve(SYMMETRIC, b),
        call(T(values=[[4, 0], [0.25, 2.75]]), T(values=[1, 2], dtype=torch.int32), T(2, 3)),
        orders=0,
    ),
    entry("native_channel_shuffle", lambda x, groups: x[:, [0, 2, 1, 3]], call(T(1, 4, 2), 2)),
    entry("view_copy", np.reshape, call(T(6), (2, 3))),
    entry("detach_copy", lambda x: x, call(T(3)), orders=0),
    entry("numpy_T", np.transpose, call(T(2, 3)), aliases=True),
    entry("matrix_H", np.transpose, call(T(2, 3)), aliases=True),
    entry("type_as", lambda x, other: x, call(T(3, dtype=torch.int64), T(2))),
    entry("is_conj", lambda x: False, call(T(3)), orders=0),
    entry("is_neg", lambda x: False, call(T(3)), orders=0),
    entry("is_pinned", lambda x: False, call(T(3)), orders=0),
    entry("is_nonzero", lambda x: True, call(T(1)), needs_data=True, orders=0),
    entry(
        "is_same_size",
        lambda x, y: x.shape == y.shape,
        call(T(3), T(3)),
        call(T(3), T(1)),
        orders=0,
    ),
    entry("dense_dim", np.ndim, call(T(3, 2)), orders=0),
    entry("sparse_dim", lambda x: 0, call(T(3, 2)), orders=0),
    entry("to_dense", lambda x: x, call(T(3, 2)), aliases=True),
    entry("sym_size", lambda x, dim: x.shape[dim], call(T(3, 2), 1), orders=0),
    entry("sym_numel", np.size, call(T(3, 2)), orders=0),
]
