import itertools
import random

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.export import ConstraintViolationError, Dim, export
from opweave.testing import assert_close

COUNTS = {"calls": 0}


class Stateful(nn.Module):
    """Each call makes the next state, and then uses it."""

    def __init__(self, state, step, use):
        super().__init__()
        self.state, self.step, self.use = state, step, use

    def forward(self, x):
        self.state = self.step(self.state, x)
        return self.use(self.state, x)


def exported(model):
    return export(model, (torch.ones(4),), dynamic_shapes=({0: Dim("n")},)).module()


def logged(log, x):
    log.append(x.sum())
    return log


def counted(_, x):
    COUNTS["calls"] += 1


def grown(table):
    return lambda old, x: table(len(x)) if old is None or len(old) < len(x) else old


def kept(old, x):
    return old


def rows(table, x):
    return x + table[: len(x)]


def looked_up(table, x):
    return x + table.index_select(0, x.long() - 1)


@pytest.mark.parametrize(
    ("state", "step", "use"),
    [
        (0, lambda n, x: n + 1, lambda n, x: x * 2 if n > 1000 else x),
        (0, lambda n, x: (n + 1) % 7, lambda n, x: x * 2 if n == 0 else x),
        (9.0, lambda n, x: n / 2, lambda n, x: x * 2 if n < 1e-3 else x),
        ([], logged, lambda log, x: x + log[-5] if len(log) > 4 else x),
        ((None,) * 5, lambda old, x: (x, *old[:4]), lambda old, x: x * (old[4] is None)),
        (None, counted, lambda _, x: x * COUNTS["calls"]),
        (itertools.count(), kept, lambda numbers, x: x * next(numbers)),
        (random.Random(0), kept, lambda source, x: x * source.random()),
        (None, kept, lambda _, x: x * np.random.rand()),
        (64, lambda n, x: max(n, len(x)), lambda n, x: x * n),
        (None, lambda n, x: n or len(x), lambda n, x: x * n),
        (False, lambda was, x: was or bool(len(x) > 9), lambda was, x: x * 2 if was else x),
        (None, grown(lambda n: torch.arange(n) / n), rows),
        (None, grown(lambda n: torch.arange(n) / n), looked_up),
    ],
)
def test_state_that_a_later_call_shows_is_refused(state, step, use):
    with pytest.raises((NotImplementedError, ConstraintViolationError), match="a later call"):
        exported(Stateful(state, step, use))


@pytest.mark.parametrize(
    ("state", "step", "use"),
    [
        (0, lambda n, x: n + 1, lambda n, x: x * 2 if n > 0 else x),
        (0, lambda n, x: n + len(x), lambda n, x: x * 2),
        ([], logged, lambda log, x: x * 2),
        (None, counted, lambda _, x: x * 2),
        (None, grown(lambda n: torch.arange(n).cos()), rows),
        (None, grown(lambda n: torch.arange(n).cos()), looked_up),
        (None, grown(lambda n: torch.arange(n).cos()), lambda table, x: table[x.long()]),
    ],
)
def test_state_that_no_later_call_shows_is_dropped(state, step, use):
    module = exported(model := Stateful(state, step, use))
    for x in map(torch.ones, (4, 9, 2)):
        assert_close(module(x), model(x))


def test_an_array_is_put_back():
    model = Stateful(np.zeros(1), lambda old, x: np.add(old, 1, old), lambda n, x: x * n.item())
    with pytest.raises(NotImplementedError, match="changes state"):
        exported(model)
    assert model.state.tolist() == [0]


def test_a_write_to_one_of_two_views_is_refused():
    whole = torch.zeros(2)
    with pytest.raises(NotImplementedError, match="shares memory"):
        exported(Stateful((whole, whole[:1]), kept, lambda views, x: views[1].add_(1) + views[0]))
    halves = Stateful(whole.chunk(2), kept, lambda views, x: views[1].add_(1) + views[0])
    assert exported(halves)(torch.ones(1)).item() == 1
