import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

WEIGHTED = [
    call(T(3, 37), [37], T(37)),
    call(T(2, 3, 4), (3, 4), None, eps=0.5),
    call(T(5), [5], T(5), eps=0.1),
    call(T(0, 4), [4], T(4)),
    call(T(2, 0), [0], T(0)),
]
ERRORS = [
    (RuntimeError, call(T(3, 4), [3])),
    (RuntimeError, call(T(3, 4), [])),
    (RuntimeError, call(T(3, 4), [4], T(3))),
    (NotImplementedError, call(T(3, dtype=torch.int64), [3])),
]


def mean(x, shape):
    return x.sum(tuple(range(-len(shape), 0)), keepdims=True) / np.prod(shape)


def rms_norm(x, shape, weight=None, eps=0):
    return x / np.sqrt(mean(x * x, shape) + eps) * (1 if weight is None else weight)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    return rms_norm(x - mean(x, shape), shape, weight, eps) + (0 if bias is None else bias)


def native_layer_norm(x, shape, weight, bias, eps):
    scale = (mean((x - mean(x, shape)) ** 2, shape) + eps) ** -0.5
    return layer_norm(x, shape, weight, bias, eps), mean(x, shape), scale


ENTRIES = [
    Entry(
        "layer_norm",
        layer_norm,
        [*WEIGHTED, call(T(2, 3, 4), [4], T(4), T(4)), call(T(3, 4), [4], bias=T(4))],
        errors=[*ERRORS, (RuntimeError, call(T(3), [3], T(3, dtype=torch.float64)))],
    ),
    Entry(
        "native_layer_norm",
        native_layer_norm,
        [call(T(3, 4), [4], T(4, dtype=torch.float32), T(4, dtype=torch.float32), 0.1)],
        (torch.float32, torch.bfloat16),
    ),
    Entry("rms_norm", rms_norm, WEIGHTED, errors=[*ERRORS, (ValueError, call(T(4), [3, 4]))]),
]
