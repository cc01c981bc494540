import numpy as np
from scipy.special import expit, ndtr

import opweave as torch
from tests.operators.table import COMPLEX, FLOATS, REALS, Entry, T, call

X = T(3, 4, low=-7, high=7)
ONE, TWO = [call(X)], [call(T(3, 4), T(3, 4))]


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x * ndtr(x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def elu(x, alpha=1):
    return np.where(x > 0, x, alpha * np.expm1(x))


def softplus(x, beta=1, threshold=20):
    return np.where(x * beta > threshold, x, np.logaddexp(0, x * beta) / beta)


def glu(x, dim=-1):
    values, gates = np.split(x, 2, dim)
    return values * expit(gates)


ENTRIES = [
    Entry("sigmoid", sigmoid, ONE, FLOATS + COMPLEX),
    Entry("relu", lambda x: np.maximum(x, 0), ONE, REALS),
    Entry("ops.aten.silu", lambda x: x * sigmoid(x), ONE, FLOATS + COMPLEX),
    Entry(
        "ops.aten.gelu",
        gelu,
        [*ONE, call(X, approximate="tanh")],
        errors=[(RuntimeError, call(X, approximate="erf"))],
    ),
    Entry("ops.aten.tanh_backward", lambda grad, y: grad * (1 - y * y), TWO),
    Entry("ops.aten.sigmoid_backward", lambda grad, y: grad * y * (1 - y), TWO),
    Entry("threshold", lambda x, t, v: np.where(x <= t, v, x), [call(X, 1, 9)], REALS),
    Entry("ops.aten.hardtanh", lambda x, a=-1, b=1: np.clip(x, a, b), [*ONE, call(X, -2, 4.5)]),
    Entry("ops.aten.relu6", lambda x: np.clip(x, 0, 6), ONE, REALS),
    Entry("ops.aten.hardsigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1), ONE),
    Entry("ops.aten.hardswish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), ONE),
    Entry("ops.aten.leaky_relu", lambda x, a=0.01: np.maximum(x, a * x), [*ONE, call(X, 0.3)]),
    Entry(
        "prelu",
        lambda x, slopes: np.where(x > 0, x, x * slopes[:, None]),
        [call(T(2, 3, 4), T(3)), call(T(2, 3), T(1))],
        errors=[(RuntimeError, call(T(2, 3), T(2)))],
    ),
    Entry("ops.aten.elu", elu, [*ONE, call(X, 0.5)]),
    Entry("selu", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), ONE),
    Entry(
        "celu",
        lambda x, alpha: alpha * elu(x / alpha),
        [call(X, 2.0)],
        errors=[(RuntimeError, call(X, 0))],
    ),
    Entry("ops.aten.softplus", softplus, [*ONE, call(X, 2, 3)]),
    Entry("ops.aten.log_sigmoid", lambda x: -softplus(-x), ONE),
    Entry("ops.aten.mish", lambda x: x * np.tanh(softplus(x)), ONE),
    Entry("hardshrink", lambda x, radius: x * (abs(x) > radius), [call(X, 2)]),
    Entry(
        "ops.aten.softshrink",
        lambda x, radius: np.sign(x) * np.maximum(abs(x) - radius, 0),
        [call(X, 2)],
        errors=[(RuntimeError, call(X, -1)), (RuntimeError, call(T(3, dtype=torch.int64)))],
    ),
    Entry("ops.aten.glu", glu, [*ONE, call(T(4, 3), 0)], errors=[(RuntimeError, call(X, 0))]),
]
