import collections
import functools
import random
import types

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.export import Dim, export
from opweave.testing import assert_close

SHARED = {}


@functools.cache
def ramp(count):
    return torch.arange(count)


class Slotted:
    __slots__ = ("value",)


class Lazy(nn.Module):
    of_class = None

    def __init__(self, fails):
        super().__init__()
        self.bias, self.fails = nn.Parameter(torch.arange(3.0)), fails
        self.nested, self.log = {"tables": [{}]}, collections.deque([1])
        self.options, self.slotted, self.seen = types.SimpleNamespace(calls=0), Slotted(), set()

    def forward(self, x):
        table = self.nested["tables"][0]
        if "bias" not in table:
            table["bias"] = self.bias.flip(0)
            self.register_buffer("ones", torch.ones(3))
        self.log.append(random.random() + np.random.rand())
        self.options.calls += 1
        self.seen.add("call")
        self.slotted.value = type(self).of_class = SHARED["last"] = x
        self.eval()
        torch.manual_seed(1)
        if self.fails:
            raise KeyError("on purpose")
        return x + table["bias"] * self.ones + ramp(3)


def random_states():
    return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    model, x, before = Lazy(fails), torch.zeros(2, 3), random_states()
    SHARED.clear(), ramp.cache_clear()
    Lazy.of_class = None
    try:
        program = export(model, (x,), dynamic_shapes=({0: Dim("n")},))
        assert program.module()(x).tolist() == [[2, 2, 2]] * 2
    except KeyError:
        assert fails
    assert (model.nested, list(model.log), model.seen) == ({"tables": [{}]}, [1], set())
    assert model.training and not model.options.calls and not list(model.buffers())
    assert not hasattr(model.slotted, "value") and Lazy.of_class is None and not SHARED
    assert random_states() == before and ramp(3).tolist() == [0, 1, 2]


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.last = {"line": [torch.zeros(2), torch.ones(2)]}, torch.zeros(2)

    def forward(self, x):
        line = self.state["line"]
        oldest, line[0], line[1], self.last = line[0], line[1], x, x * 2
        return oldest


def test_tensors_assigned_at_any_depth_are_state_if_a_later_call_reads_them():
    program, twin = export(Delay(), (torch.ones(2),)), Delay()
    assert [*program.graph_signature.buffers_to_mutate.values()] == ["state_line_0", "state_line_1"]
    module = program.module()
    for x in torch.randn(4, 2):
        assert_close(module(x), twin(x))


class Remembering(nn.Module):
    def __init__(self, step, memory):
        super().__init__()
        self.step, self.memory = step, memory

    def forward(self, x):
        self.memory = self.step(self.memory, x)
        return x + self.memory


@pytest.mark.parametrize(
    ("step", "memory"),
    [
        (lambda old, x: x if old is None else old + x, None),
        (lambda old, x: x if old is None or old.sum() > 0 else old, None),
        (lambda old, x: old + len(x), 0),
        (lambda old, x: torch.cat([old, x]), torch.zeros(0)),
    ],
)
def test_state_that_a_graph_cannot_hold_is_refused(step, memory):
    with pytest.raises(NotImplementedError, match="changes memory"):
        export(Remembering(step, memory), (torch.ones(1),))


@pytest.mark.parametrize(
    "step", [lambda old, x: x * 2, lambda old, x: torch.full_like(x, 2) if old is None else old]
)
def test_a_change_that_no_later_call_shows_is_dropped(step):
    program = export(Remembering(step, None), (torch.ones(1),))
    assert program.module()(torch.ones(1)).item() == 3
    assert len(program.graph_signature.output_specs) == 1


def test_a_module_in_a_closure_is_kept_too_whatever_it_is_called():
    graph = Lazy(fails=False)
    program = export(Remembering(lambda old, x: graph(x), None), (torch.zeros(3),))
    assert program.module()(torch.zeros(3)).tolist() == [2, 2, 2] and not graph.options.calls
