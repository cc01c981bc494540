import math
import pickle
from copy import deepcopy

import pytest

import opweave as torch
import opweave.nn.functional as F
from opweave import fx, nn


@fx.wrap
def halved_if_positive(x):
    return x / 2 if x.sum() > 0 else x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
        self.weight = nn.Parameter(torch.ones(4, 4))
        self.register_buffer("shift", torch.arange(4.0))

    def forward(self, input, *, scale=2):
        rows, columns = input.shape
        y = F.gelu(self.layers(input) @ self.weight.t()) + self.shift
        return {"y": y.view(rows, -1)[:, 1:] * scale / math.sqrt(columns)}


def calls(module):
    return [(n.op, n.target) for n in module.graph.nodes if n.op in ("call_module", "get_attr")]


def test_a_traced_module_shares_parameters_and_follows_sizes():
    block = Block()
    traced = fx.symbolic_trace(block)
    assert calls(traced) == [
        ("call_module", "layers.0"),
        ("call_module", "layers.1"),
        ("get_attr", "weight"),
        ("get_attr", "shift"),
    ]
    assert traced.state_dict().keys() == block.state_dict().keys()
    block.weight.data.mul_(3)
    x = torch.randn(5, 3)
    for twin in (traced, deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert torch.equal(twin(input=x, scale=3)["y"], block(x, scale=3)["y"])


def test_a_tracer_chooses_its_leaves():
    class Deep(fx.Tracer):
        def is_leaf_module(self, m, module_qualified_name):
            return False

    block, x = Block(), torch.randn(2, 3)
    traced = fx.GraphModule(block, Deep().trace(block))
    assert not traced.graph.find_nodes(op="call_module")
    assert torch.equal(traced(x)["y"], block(x)["y"])


def test_control_flow_is_refused_and_everything_is_put_back():
    class Branching(Block):
        def forward(self, x):
            return x if x.sum() > 0 else self.weight

    module, sqrt = Branching(), math.sqrt
    with pytest.raises(fx.proxy.TraceError, match="control flow"):
        fx.symbolic_trace(module)
    assert type(module.weight) is nn.Parameter and math.sqrt is sqrt
    assert module.layers(torch.ones(1, 3)).shape == (1, 4)


def test_concrete_args_are_fixed_and_checked():
    def choose(pair, flag):
        return pair[0] + pair[1] if flag else pair[0]

    traced = fx.symbolic_trace(choose, {"flag": True, "pair": (fx.PH, fx.PH)})
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert traced((1, 2), True) == 3
    with pytest.raises(AssertionError, match="flag was traced as True"):
        traced((1, 2), False)


def test_a_wrapped_function_is_one_call():
    traced = fx.symbolic_trace(lambda x: halved_if_positive(x) + 1)
    assert [traced(torch.tensor(v)).item() for v in (4.0, -4.0)] == [3, -3]


def test_writes_are_recorded_as_writes():
    def update(x):
        x += 1
        x[0] = (-2) ** x[1]

    x = torch.ones(2)
    fx.symbolic_trace(update)(x)
    assert x.tolist() == [4, 2]
