import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

DTYPES = (torch.float32, torch.float64, torch.bfloat16)


def across(values, x, default):
    return default if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


def batch_norm(x, mean, variance, weight=None, bias=None, training=False, eps=1e-5):
    if training:
        axes = (0, *range(2, x.ndim))
        mean, variance = x.mean(axes), x.var(axes)
    unit = (x - across(mean, x, 0)) / np.sqrt(across(variance, x, 1) + eps)
    return unit * across(weight, x, 1) + across(bias, x, 0)


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    rows = x.reshape(len(x), groups, np.prod(x.shape[1:]) // groups)
    unit = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + eps)
    return unit.reshape(x.shape) * across(weight, x, 1) + across(bias, x, 0)


def local_response_norm(x, size, alpha):
    windows = [x[:, max(c - size // 2, 0) : c + (size + 1) // 2] for c in range(x.shape[1])]
    return x / (1 + alpha / size * np.stack([(w * w).sum(1) for w in windows], 1)) ** 0.75


def statistics(channels):
    return T(channels, grad=False), T(channels, low=0.5, grad=False)


def native_group_norm(x, weight, bias, samples, channels, length, groups, eps):
    rows = x.reshape(samples, groups, -1)
    return group_norm(x, groups, weight, bias, eps), rows.mean(2), (rows.var(2) + eps) ** -0.5


ENTRIES = [
    Entry(
        "native_group_norm",
        native_group_norm,
        [call(T(2, 4, 3), T(4), T(4), 2, 4, 3, 2, 0.1)],
        DTYPES,
        errors=[(RuntimeError, call(T(2, 4, 3), None, None, 2, 4, 9, 2, 0.1))],
    ),
    Entry(
        "nn.functional.batch_norm",
        batch_norm,
        [
            call(T(2, 3, 4, 5), *statistics(3), T(3), T(3)),
            call(T(4, 19), *statistics(19), eps=0.5),
            call(T(2, 3, 19), None, None, T(3), T(3), True),
            call(T(9, 19), None, None, None, T(19), True),
            call(T(0, 3, 2), *statistics(3), T(3)),
        ],
        DTYPES,
        errors=[
            (RuntimeError, call(T(2, 3), None, None)),
            (RuntimeError, call(T(2, 3), *statistics(4))),
            (RuntimeError, call(T(2, 3), *statistics(3), T(3, dtype=torch.float64))),
            (ValueError, call(T(2, 3), T(3), None, training=True)),
            (ValueError, call(T(1, 3), None, None, training=True)),
        ],
    ),
    Entry(
        "nn.functional.group_norm",
        group_norm,
        [
            call(T(2, 6, 19), 3, T(6), T(6)),
            call(T(1, 4, 2, 3), 1, None, T(4), eps=0.5),
            call(T(3, 8), 2, T(8)),
            call(T(0, 4, 2), 2, T(4)),
        ],
        DTYPES,
        errors=[(RuntimeError, call(T(2, 5, 3), n)) for n in (0, 2)],
    ),
    Entry(
        "nn.functional.instance_norm",
        lambda x, weight=None: group_norm(x, x.shape[1], weight),
        [call(T(2, 3, 5)), call(T(2, 3, 2, 2), weight=T(3))],
        DTYPES,
        errors=[(ValueError, call(T(2, 3, 1)))],
    ),
    Entry(
        "nn.functional.local_response_norm",
        local_response_norm,
        [call(T(2, 5, 3), 2, 0.5), call(T(2, 4, 2, 2), 5, 0.1)],
        DTYPES[:2],
        errors=[(ValueError, call(T(2, 3), 2))],
    ),
]
