import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call
from tests.operators.table.indexing import at

DTYPES = (torch.float32, torch.float64, torch.bfloat16)
PAIR = (T(3, 4), T(3, 4))
CHANCES = T(3, 4, low=0.1, high=0.9)
SIGNS = T(values=[1, -1, -1, 1], grad=False)


def loss(name, elements, calls, errors=()):
    """An entry that tries each of `calls` under each reduction."""

    def reference(*args, reduction, **options):
        return (np.asarray, np.mean, np.sum)[reduction](elements(*args, **options))

    def reducing(each, reduction):
        return call(*each.args, reduction=reduction, **each.kwargs)

    every = [reducing(each, reduction) for each in calls for reduction in range(3)]
    bad = [reducing(calls[0], 3), *[reducing(each, 1) for each in errors]]
    return Entry(
        f"ops.aten.{name}", reference, every, DTYPES, errors=[(RuntimeError, each) for each in bad]
    )


def huber(x, y, delta=1.0):
    return np.where(abs(x - y) < delta, (x - y) ** 2 / 2, delta * (abs(x - y) - delta / 2))


def surprise(x, y, weight=1, pos_weight=1):
    return -weight * (pos_weight * y * np.log(x) + (1 - y) * np.log(1 - x))


def poisson(x, y, log_input, full, eps):
    stirling = np.where(y > 1, y * np.log(y) - y + np.log(2 * np.pi * y) / 2, 0)
    return (np.exp(x) - y * x if log_input else x - y * np.log(x + eps)) + full * stirling


def cosine(x, y, dim=1):
    x, y = np.broadcast_arrays(x, y)
    return (x * y).sum(dim) / np.sqrt((x * x).sum(dim) * (y * y).sum(dim))


def distance(x, y, p=2, eps=1e-6, keepdim=False):
    return np.linalg.norm(x - y + eps, p, -1, keepdim)


def triplet(anchor, positive, negative, margin=1, p=2, swap=False):
    far = np.minimum(
        distance(anchor, negative, p), distance(positive, negative, p) if swap else np.inf
    )
    return np.maximum(margin + distance(anchor, positive, p) - far, 0)


def multi_margin(x, y, p=1, margin=1, weight=None):
    excess = np.maximum(margin - np.take_along_axis(x, y[..., None], -1) + x, 0) ** p
    return (excess.sum(-1) - margin**p) / x.shape[-1] * (1 if weight is None else weight[y])


def multilabel_margin(x, y):
    if x.ndim == 2:
        return np.array([multilabel_margin(*row) for row in zip(x, y, strict=True)])
    labels = y[: [*y, -1].index(-1)]
    return np.maximum(1 - x[labels, None] + np.delete(x, labels), 0).sum() / len(x)


ENTRIES = [
    loss("mse_loss", lambda x, y: (x - y) ** 2, [call(*PAIR), call(T(2, 3), T(3))]),
    loss("l1_loss", lambda x, y: abs(x - y), [call(*PAIR)]),
    loss(
        "smooth_l1_loss",
        lambda x, y, beta=1: huber(x, y, beta) / beta if beta else abs(x - y),
        [call(*PAIR, beta=2.0), call(*PAIR, beta=0.0)],
        [call(*PAIR, beta=-1.0)],
    ),
    loss("huber_loss", huber, [call(*PAIR, delta=2.0)], [call(*PAIR, delta=0.0)]),
    loss(
        "binary_cross_entropy",
        surprise,
        [call(CHANCES, CHANCES), call(CHANCES, CHANCES, T(4))],
        [call(T(3, 4, low=2), CHANCES), call(CHANCES, T(3, 4, high=-1)), call(CHANCES, T(4))],
    ),
    loss(
        "binary_cross_entropy_with_logits",
        lambda x, *rest: surprise(1 / (1 + np.exp(-x)), *rest),
        [call(T(3, 4), CHANCES), call(T(3, 4), CHANCES, T(3, 1), T(4)), call(T(values=0), T())],
    ),
    loss(
        "kl_div",
        lambda x, y, log_target=False: np.exp(y) * (y - x) if log_target else y * (np.log(y) - x),
        [call(T(3, 4), CHANCES), call(*PAIR, log_target=True)],
    ),
    loss(
        "poisson_nll_loss",
        poisson,
        [call(CHANCES, T(3, 4, low=0.1), flag, not flag, 1e-8) for flag in (False, True)],
    ),
    loss("soft_margin_loss", lambda x, y: np.log1p(np.exp(-x * y)), [call(T(3, 4), SIGNS)]),
    loss(
        "hinge_embedding_loss",
        lambda x, y, margin: np.where(y == 1, x, np.maximum(margin - x, 0)),
        [call(T(3, 4), SIGNS, 0.5)],
    ),
    loss(
        "margin_ranking_loss",
        lambda x, y, sign, margin: np.maximum(margin - sign * (x - y), 0),
        [call(T(4), T(4), SIGNS, 0.5)],
    ),
    loss(
        "cosine_embedding_loss",
        lambda x, y, sign, margin: np.where(
            sign == 1, 1 - cosine(x, y), np.maximum(cosine(x, y) - margin, 0)
        ),
        [call(T(4, 3), T(4, 3), SIGNS, -0.5)],
        [call(T(4), T(4), SIGNS)],
    ),
    loss(
        "triplet_margin_loss",
        triplet,
        [call(*PAIR, T(3, 4)), call(*PAIR, T(3, 4), 2.0, 3.0, swap=True)],
        [call(*PAIR, T(4))],
    ),
    loss(
        "multi_margin_loss",
        multi_margin,
        [call(T(3, 4), at([3, 0, 0])), call(T(4), at(1), 2, 0.5, T(4))],
        [call(T(4), at(4)), call(T(4), at(0), 3), call(T(3, 4), at([0]))],
    ),
    loss(
        "multilabel_margin_loss",
        multilabel_margin,
        [call(T(2, 4), at([[3, 0, -1, 1], [-1, 2, 2, 2]])), call(T(3), at([1, 1, 0]))],
        [call(T(2), at([-1, 2])), call(T(2), at([-2, 0]))],
    ),
    Entry(
        "cosine_similarity",
        cosine,
        [call(*PAIR), call(T(3, 1, 4), T(2, 4), -1), call(T(1), T(3), 0)],
    ),
    Entry(
        "pairwise_distance", distance, [call(*PAIR), call(T(3, 4), T(4), 3.0, 0.1, True)], DTYPES
    ),
    Entry(
        "pdist",
        lambda x, p=2: distance(x[:, None], x, p, 0)[np.triu_indices(len(x), 1)],
        [call(T(4, 3)), call(T(3, 2), 1.0), call(T(1, 3))],
        DTYPES,
        errors=[(RuntimeError, call(T(3))), (RuntimeError, call(T(3, 2), -1.0))],
    ),
]
