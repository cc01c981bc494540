import pytest

import opweave as torch
from opweave import nn
from opweave.export import Dim, export
from opweave.export.recording import _Recorder
from opweave.export.repeats import Repeats
from opweave.nn import functional as F
from opweave.testing import assert_close


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(model, *shape):
    with torch.no_grad():
        return export(model, (torch.randn(*shape),), dynamic_shapes=({0: Dim("n")},))


def through_views(x):
    y = x + 1
    for _ in range(3):
        y.t()[0].mul_(2)
    return y


LOOKALIKES = {
    "kinds of number": lambda x: [x.long() + each for each in (1, 1.0, True, 1)],
    "signs of zero": lambda x: [1 / (x.abs() * each) for each in (0.0, -0.0)],
    "layouts": lambda x: [(each + 1).reshape(-1) for each in (x, x.t().contiguous().t(), x)],
    "sizes from data": lambda x: [each.nonzero() + 1 for each in (x > 0, x > 1, x > 2)],
    "constants": lambda x: [x * (torch.tensor(each) + 1).item() for each in (2, 3)],
    "writes through views": through_views,
    "operands given back": lambda x: [F.dropout(each, 0.5, False) for each in (x, x + 1)],
    "random draws": lambda x: (torch.rand_like(x) == torch.rand_like(x)).all(),
}


def description(program):
    def described(value):
        is_tensor = isinstance(value, torch.Tensor)
        return str((value.dtype, value.shape, value.stride()) if is_tensor else value)

    nodes = program.graph.nodes
    metas = [(described(x.meta.get("val")), x.meta.get("nn_module_stack")) for x in nodes]
    return program.graph_module.code, metas


@pytest.mark.parametrize("function", LOOKALIKES.values(), ids=LOOKALIKES)
def test_calls_that_look_alike_keep_their_own_results(function, monkeypatch):
    program, x = exported(Call(function), 4, 3), torch.randn(7, 3)
    assert_close(program.module()(x), function(x))
    monkeypatch.setattr(Repeats, "call", lambda self, op, args: op.call(args))
    assert description(program) == description(exported(Call(function), 4, 3))


def stack(depth):
    def layer():
        return nn.Sequential(nn.Linear(80, 80), nn.Unflatten(1, (2, 40)), nn.Tanh(), nn.Flatten())

    return nn.Sequential(*(layer() for _ in range(depth)))


def test_more_layers_of_one_kind_need_no_more_results_worked_out(monkeypatch):
    calls, run = [], _Recorder._run
    monkeypatch.setattr(_Recorder, "_run", lambda *args: calls.append(args[1]) or run(*args))
    exported(stack(3), 4, 80)
    shallow, model, x = len(calls), stack(12), torch.randn(5, 80)
    program = exported(model, 4, 80)
    assert len(calls) == 2 * shallow
    assert_close(program.module()(x), model(x))
    assert list(program.graph.find_nodes(op="call_function")[-1].meta["nn_module_stack"]) == [
        *("", "11", "11.3")
    ]
