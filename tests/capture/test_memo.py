"""A model's guards are skipped while nothing changes, and every change is still noticed."""

import gc
import weakref

import pytest

import opweave as torch
from opweave import nn
from opweave.capture import memo
from tests.capture.support import compiled, outcome

X = torch.ones(2, 3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain, self.steps = nn.Linear(3, 3), 1.5, [1, 2]

    def forward(self, x):
        return self.linear(x) * self.gain + sum(self.steps) + self.training


class Doubling(Block):
    def forward(self, x):
        return x * 2


@pytest.fixture
def full_checks(monkeypatch):
    calls, original = [], memo.Memo._in_full
    monkeypatch.setattr(memo.Memo, "_in_full", lambda *args: calls.append(1) or original(*args))
    return calls


def settled(full_checks, model):
    fast = compiled(lambda model, x: model(x), fullgraph=True)
    for _ in range(12):
        full_checks.clear()
        fast(model, X)
    assert not full_checks
    return fast


def rebind_twice(block):
    for _ in range(100):  # Python specialises the store, and uses the float's address again
        block.gain = block.gain + 0.25


@pytest.mark.parametrize(
    "change",
    [
        rebind_twice,
        lambda block: block.eval(),
        lambda block: block.steps.__setitem__(0, 7),
        lambda block: block.steps.append(3),
        lambda block: block.register_forward_hook(lambda *args: args[2] + 1),
        lambda block: setattr(block, "__class__", Doubling),
        lambda block: setattr(block, "__dict__", vars(block) | {"gain": 4.0}),
        lambda block: setattr(block, "forward", lambda x: x),
        lambda block: setattr(block.linear, "bias", None),
        lambda block: setattr(block.linear, "weight", nn.Parameter(torch.eye(3))),
        lambda block: setattr(block.linear.weight, "data", torch.eye(4)),
        lambda block: block.double(),
    ],
)
def test_a_change_deep_in_a_model(full_checks, change):
    model = nn.Sequential(*[Block() for _ in range(12)])
    fast, before = settled(full_checks, model), outcome(model, X)
    change(model[7])
    expected = outcome(model, X)
    assert expected != before
    if isinstance(expected[0], type):  # an error, which `fullgraph` reports in its own way
        with pytest.raises(RuntimeError):
            fast(model, X)
    else:
        assert outcome(fast, model, X) == expected


def test_another_model_of_the_same_shape(full_checks):
    first, second = (nn.Sequential(*[Block() for _ in range(12)]) for _ in range(2))
    fast = settled(full_checks, first)
    for model in [second, first] * 8:
        assert outcome(fast, model, X) == outcome(model, X)
    assert len(fast.graphs) == 1


def test_what_changes_in_every_call_is_left_to_python(full_checks):
    model = nn.Sequential(*[Block() for _ in range(12)])
    fast = settled(full_checks, model)
    for count in range(20):
        model[3].calls = count
        full_checks.clear()
        fast(model, X)
    assert not full_checks
    model[3].gain = 0.5
    assert outcome(fast, model, X) == outcome(model, X)


def test_a_memo_keeps_no_model_alive(full_checks):
    model = nn.Sequential(*[Block() for _ in range(12)])
    fast = settled(full_checks, model)
    references = weakref.ref(model[2]), weakref.ref(model[2].linear.weight)
    del model
    gc.collect()
    assert [each() for each in references] == [None, None]
    other = nn.Sequential(*[Block() for _ in range(12)])
    assert outcome(fast, other, X) == outcome(other, X)
