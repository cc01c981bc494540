import gc
import logging

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.export import Dim, export
from opweave.testing import assert_close


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def check(function, dim, sizes):
    module = export(Call(function), (torch.ones(9, 2),), dynamic_shapes=({0: dim},)).module()
    for x in (torch.randn(size, 2) for size in sizes):
        assert_close(module(x), function(x))


def by_key(x):
    key = f"rows{x.shape[0]}"
    scale = {"rows10": 2}.get(key, 1)
    return x * scale


def choosing(x):
    if str(x.shape[0]) == ("10" if x.ndim else "11"):
        return x * 2
    return x


def swallowing(x):
    try:
        return x * {9: 2, 10: 3}[x.shape[0]]
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [
        by_key,
        swallowing,
        choosing,
        lambda x: x * len(f"{x.shape[0]:d}"),
        lambda x: x * 2 if str(x.shape) == "torch.Size([10, 2])" or "8" in repr(x.shape) else x,
        lambda x: x * 2 if x.shape[0] in {8, 11} else x,
        lambda x: x * x.shape[0].bit_length(),
    ],
)
def test_text_and_keys_that_steer_the_model_get_a_graph_for_each_size(function):
    check(function, Dim("n", min=8, max=11), range(8, 12))


def talking(x):
    message = f"got {x.shape} in {'rows' if x.ndim else 'all'}"
    torch._assert(x.ndim == 2, message)
    logging.getLogger(__name__).error("%s and %s", x.shape, str(x.shape[0]))
    if x.shape[0] > 100:
        raise ValueError(", ".join(str(each) for each in x.shape))
    return x * 2


def matching(x):
    match x.shape[0], x.shape[0] / 2:
        case int(rows), float():
            return x * rows
    return x


def ready_for_symbols(x):
    try:
        return x * {}.get(x.shape, 2)
    except TypeError:
        return x * 2


@pytest.mark.parametrize(
    "function",
    [
        talking,
        matching,
        ready_for_symbols,
        lambda x: x * 2 if (x.shape[0] > 3) is True else x,
        lambda x: x * 2 if type(x.shape[0]) is int else x,
        lambda x: x * 2 if isinstance(x.shape[0] / 2, float) else x,
        lambda x: x * 2 if x.t().is_contiguous() else x,
        lambda x: x * np.sqrt(x.shape[0]),
    ],
)
def test_other_uses_keep_the_axis_free(function):
    check(function, Dim("n"), (0, 1, 2, 4, 9, 100))


def by_length(x):
    return x * len(x)


def test_len_stays_dynamic_after_a_freeze():
    gc.freeze()
    try:
        check(by_length, Dim("n"), (1, 30))
    finally:
        gc.unfreeze()
