"""The random operators. test_random.py checks their seeded values and distributions."""

import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, always, call

MANY, POSITIVE = T(20), T(20, low=1)


def drawing(name, low, high, arguments, **options):
    bounds = lambda *args, **kwargs: (low, high)  # noqa: E731
    return Entry(name, bounds, [arguments], (torch.float32,), orders=0, seeded=True, **options)


ENTRIES = [
    drawing("rand", 0, 1, call((20,))),
    drawing("randn", -6, 6, call((20,))),
    drawing("randint", 2, 4, call(2, 5, (20,)), result=always(torch.int64)),
    drawing("randperm", 0, 9, call(10), result=always(torch.int64)),
    drawing("rand_like", 0, 1, call(MANY)),
    drawing("randn_like", -6, 6, call(MANY)),
    drawing("randint_like", 0, 4, call(MANY, 5)),
    drawing("multinomial", 0, 19, call(POSITIVE, 9), result=always(torch.int64)),
    drawing("poisson", 0, 30, call(POSITIVE)),
    drawing("binomial", 0, 9, call(T(values=[9] * 20), T(20, low=0.2, high=0.8))),
    drawing("_standard_gamma", 0, 30, call(POSITIVE)),
    drawing("_sample_dirichlet", 0, 1, call(POSITIVE)),
    drawing("native_dropout", 0, 6, call(POSITIVE, 0.5, True)),
    drawing("feature_dropout", 0, 6, call(T(4, 5, 2, low=1), 0.5, True)),
    drawing("alpha_dropout", -2, 6, call(POSITIVE, 0.5, True)),
    drawing("feature_alpha_dropout", -2, 6, call(T(4, 5, 2, low=1), 0.5, True)),
    drawing("ops.aten.random", 0, 4, call(MANY, 5)),
    drawing("ops.aten.exponential", 0, 30, call(MANY)),
    drawing("ops.aten.geometric", 1, 50, call(MANY, 0.5)),
    drawing("ops.aten.log_normal", 0, 1e5, call(MANY)),
    drawing("ops.aten.cauchy", -1e5, 1e5, call(MANY)),
    Entry("ops.aten.bernoulli", lambda p: p, [call(T(values=[[0, 1], [1, 1]], grad=False))]),
    Entry(
        "ops.aten.normal",
        lambda mean, std: mean + std,
        [call(T(2, 3, grad=False), 0.0), call(T(2, 1, grad=False), T(values=[0, 0], grad=False))],
        errors=[(RuntimeError, call(T(2), T(values=[1, -1])))],
        orders=0,
    ),
    Entry(
        "rrelu",
        lambda x, lower, upper, training: np.where(x > 0, x, x * (lower + upper) / 2),
        [call(T(2, 3), 0.1, 0.3, False), call(T(2, 3), 0.25, 0.25, True)],
        errors=[(RuntimeError, call(T(2), 0.3, 0.1))],
    ),
    Entry(
        "ops.aten.native_dropout_backward",
        lambda grad, mask, scale: grad * mask * scale,
        [call(T(2, 3), T(2, 3, dtype=torch.bool), 2.0)],
    ),
]
