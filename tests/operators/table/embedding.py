import numpy as np

import opweave as torch
from tests.operators.table import FLOATS, Entry, T, call
from tests.operators.table.indexing import at, below


def dense_backward(grad, indices, rows, padding, by_frequency):
    total = np.zeros((rows, grad.shape[-1]))
    np.add.at(total, indices, grad)
    total[np.arange(rows) == padding] = 0
    counts = np.bincount(indices.ravel(), minlength=rows).clip(1)
    return total / counts[:, None] if by_frequency else total


def renorm(weight, indices, max_norm, norm_type):
    norms = np.linalg.norm(weight[indices], norm_type, -1, True)
    weight[indices] *= np.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    return weight


def bag(
    weight, indices, offsets, _=False, mode=0, sparse=False, factors=None, last=False, pad=None
):
    owners = np.searchsorted(offsets, np.arange(len(indices)), "right") - 1
    rows = weight[indices] * (1 if factors is None else factors[:, None])
    kept = indices != (-1 if pad is None else pad % len(weight))
    members = [kept & (owners == each) for each in range(len(offsets) - last)]
    fold, nothing = (np.sum, np.mean, np.max)[mode], np.zeros(weight.shape[1])
    bags = [fold(rows[each], 0) if each.any() else nothing for each in members]
    sizes = np.sum(members, 1)
    sources = [indices[each][rows[each].argmax(0)] if each.any() else nothing for each in members]
    return np.array(bags), owners, sizes, np.array(sources) if mode == 2 else sizes


BAGS = (T(5, 19), at([0, 4, 4, 2, 1, 3]), at([0, 3, 3, 5]))

ENTRIES = [
    Entry(
        "embedding",
        lambda weight, indices: weight[indices],
        [call(T(4, 3), below(4, 2, 5)), call(T(4, 3), at(1)), call(T(4, 3), below(4, 0))],
        errors=[
            (IndexError, call(T(4, 3), at([-1]))),
            (RuntimeError, call(T(4), at([0]))),
            (NotImplementedError, call(T(4, 3), at([0]), sparse=True)),
        ],
    ),
    Entry(
        "ops.aten.embedding_dense_backward",
        dense_backward,
        [call(T(2, 5, 3), below(4, 2, 5), 4, *options) for options in ((-1, False), (2, True))],
    ),
    Entry(
        "ops.aten.embedding_renorm",
        renorm,
        [call(T(5, 3), at([[0, 2], [2, 4]]), 3.0, 2.0), call(T(5, 3), at([1]), 1.0, 1.0)],
        orders=0,
    ),
    Entry(
        "ops.aten.one_hot",
        lambda x, classes=-1: np.eye(x.max() + 1 if classes < 0 else classes)[x],
        [call(below(4, 2, 3), 6), call(at(2), 3), call(below(4, 5))],
        (torch.int64,),
        errors=[(RuntimeError, call(at([3]), 3)), (RuntimeError, call(at([-1])))],
        needs_data=True,
    ),
    Entry(
        "embedding_bag",
        bag,
        [
            *[
                call(*BAGS, False, mode, False, None, last)
                for mode in range(3)
                for last in (False, True)
            ],
            *[call(*BAGS, False, mode, False, None, False, -1) for mode in range(3)],
            call(*BAGS, False, 0, False, T(6)),
        ],
        FLOATS,
        errors=[
            *[
                (RuntimeError, call(T(4, 3), at([0, 1]), at(offsets), False, mode))
                for offsets in ([1], [0, 3], [0, 2, 1])
                for mode in (0, 2)
            ],
            (RuntimeError, call(T(4, 3), at([4]), at([0]))),
            (RuntimeError, call(*BAGS, False, 1, False, T(6))),
        ],
    ),
]
