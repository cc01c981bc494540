"""What a file checks and what it gives back, as a runtime sees them without `ONNXProgram`."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opweave as torch
from opweave import nn
from opweave.export import Dim
from opweave.testing import assert_close


def runner(program):
    onnx.checker.check_model(model := program.model_proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(*inputs, **state):
        pairs = zip(session.get_inputs(), inputs, strict=True)
        return session.run(None, {x.name: np.array(y, np.float32) for x, y in pairs} | state)

    return run


def limited(x, y):
    assert x.shape[0] < 5
    return x.sum() + y.sum()


N = Dim("n")


@pytest.mark.parametrize(
    ("function", "dims", "good", "bad"),
    [
        (lambda x, y: x * 2, (Dim("n", max=4), None), (4, 4), (5, 4)),
        (lambda x, y: y * 2, (Dim("n", min=2), None), (2, 4), (1, 4)),
        (lambda x, y: x + y, (N, N), (3, 3), (3, 1)),
        (lambda x, y: x + y, (Dim.DYNAMIC, Dim.DYNAMIC), (3, 3), (1, 3)),
        (lambda x, y: x.sum() * y, (N + 1, 3 * N - 5), (3, 1), (3, 4)),
        (lambda x, y: x * 2, (2 * N, None), (6, 4), (5, 4)),
        (lambda x, y: torch.ones(1), (Dim("n", max=4), None), (4, 4), (5, 4)),
        (limited, (N, None), (1, 4), (5, 4)),
    ],
)
def test_a_file_refuses_sizes_that_it_does_not_hold_for(function, dims, good, bad):
    shapes = [{0: each} for each in dims]
    run = runner(torch.onnx.export(function, (torch.ones(4), torch.ones(4)), dynamic_shapes=shapes))
    assert_close(torch.tensor(run(*map(np.ones, good))[0]), function(*map(torch.ones, good)))
    with pytest.raises(Exception, match="the graph assumes"):
        run(*map(np.ones, bad))


def by_item(x):
    torch._check(x.argmax().item() == 1)
    return x * 2


def by_count(x):
    torch._check(x[x > 0].shape[0] == 2)
    return x * 2


def by_tensor(x):
    torch._check_tensor_all(x > 0)
    return x * 2


def by_operator(x):
    torch._assert_async((x > 0).all(), "the graph assumes positive numbers")
    return x * 2


def in_a_branch(x):
    return torch.cond(x[0] < 9, by_operator, torch.neg, (x,))


def on_a_path(x):
    return by_item(x) if x.shape[0] == 2 else x


@pytest.mark.parametrize(
    "function", [by_item, by_count, by_tensor, by_operator, in_a_branch, on_a_path]
)
def test_a_file_refuses_data_that_the_model_does(function):
    run = runner(torch.onnx.export(function, torch.tensor([1.0, 2]), dynamic_axes={"x": [0]}))
    assert run([1, 3])[0].tolist() == [2, 6]
    with pytest.raises(Exception, match="the graph assumes"):
        run([1, -3])


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.total = torch.zeros(2)

    def forward(self, x, cache):
        cache.add_(x)
        self.total = self.total + x
        self.steps += 1
        return self.total * self.steps.item()


def test_writes_are_outputs_and_state_is_an_input_with_its_value_as_the_default():
    model, x = Streaming(), torch.tensor([1.0, 2])
    program = torch.onnx.export(model, (x, torch.ones(2)), verify=True)
    assert model.steps == 0 and not model.total.any()
    graph = program.model.graph
    assert {each.name for each in graph.inputs} == {"x", "cache", "steps", "total"}
    assert [each.name for each in graph.outputs] == [
        "output",
        "steps_out",
        "cache_out",
        "total_out",
    ]
    result, steps, cache, total = (run := runner(program))([1, 2], [1, 1])
    assert (result.tolist(), cache.tolist()) == ([1, 2], [2, 3])
    assert run([1, 2], cache, steps=steps, total=total)[0].tolist() == [4, 8]
    for _ in range(3):
        assert_close(program(x, torch.ones(2))[0], model(x, torch.ones(2)))


def test_an_entry_assigned_in_an_input_is_an_output_too():
    class Step(nn.Module):
        def forward(self, x, memory):
            memory["keys"] = torch.cat([memory["keys"], x])
            return memory["keys"].sum()

    args = torch.ones(1), {"keys": torch.zeros(2)}
    program = torch.onnx.export(Step(), args, dynamic_axes={"memory_keys": [0]}, verify=True)
    assert [each.tolist() for each in program(*args)] == [1, [0, 0, 1]]
    with pytest.raises(NotImplementedError, match="replaces its input memory_keys"):
        torch.export.export(Step(), args)
