import inspect

import pytest

import opweave as torch
from opweave import nn
from opweave.export import ConstraintViolationError, Dim, export
from opweave.testing import assert_close


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def targets(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def test_weights_are_inputs_and_the_module_follows_a_dynamic_batch():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
    program = export(model, (torch.randn(1, 3),), dynamic_shapes=({0: Dim("batch", max=8)},))
    assert targets(program) == ["aten.linear.default", "aten.relu.default"]
    assert program.graph_signature.inputs_to_parameters == {
        "p_0_weight": "0.weight",
        "p_0_bias": "0.bias",
    }
    assert program.graph_signature.user_inputs == (list(program.graph.nodes)[2].name,)
    assert list(program.range_constraints.values()) == [(0, 8)]
    x = torch.randn(5, 3)
    assert_close(program.module()(x), model(x))
    assert program.module().state_dict().keys() == model.state_dict().keys()
    for bad, message in [((9, 3), "from 0 to 8"), ((2, 4), "must have size"), ((3,), "2D")]:
        with pytest.raises(RuntimeError, match=message):
            program.module()(torch.randn(bad))


def test_writes_become_outputs_and_tracing_changes_nothing():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.scale = nn.BatchNorm1d(2), torch.tensor([1.0, 2.0])
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            x[:, 0] += torch.tensor(1.0)
            return self.norm(x) * self.scale

    model, twin, x = Counting(), Counting(), torch.randn(4, 2)
    program = export(model, (x,))
    assert model.calls.item() == 0 and model.norm.running_mean.tolist() == [0, 0]
    assert not any(name.split(".")[1].endswith("_") for name in targets(program) if "." in name)
    assert set(program.graph_signature.buffers_to_mutate.values()) == set(
        dict(model.named_buffers())
    )
    assert "scale" in program.constants
    first, second = x.clone(), x.clone()
    assert_close(program.run_decompositions().module()(first), twin(second))
    assert_close(first, second)
    assert_close(model.state_dict(), twin.state_dict())


def test_nested_inputs_keywords_and_fixed_values():
    class Nested(nn.Module):
        def forward(self, pair, *, options):
            total = pair[0][::2] + pair[1] * options["scale"]
            return {"total": total, "rest": (None, total.shape[0])}

    half = Dim("half")
    shapes = {"pair": [{0: 2 * half}, {0: half}]}
    kwargs = {"options": {"scale": 3}}
    program = export(Nested(), ([torch.ones(4), torch.ones(2)],), kwargs, dynamic_shapes=shapes)
    result = program.module()([torch.ones(6), torch.ones(3)], **kwargs)
    assert result["total"].tolist() == [4] * 3 and result["rest"] == (None, 3)
    with pytest.raises(RuntimeError, match="exported as 3"):
        program.module()([torch.ones(6), torch.ones(3)], options={"scale": 4})


def test_a_fixed_axis_names_the_line():
    line = inspect.currentframe().f_lineno + 1
    model = Call(lambda x: x @ torch.ones(3))
    with pytest.raises(ConstraintViolationError, match=f"test_exporting.py:{line} fixes n at 3"):
        export(model, (torch.ones(3),), dynamic_shapes=({0: Dim("n")},))
    program = export(model, (torch.ones(3),), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(RuntimeError, match="assumes"):
        program.module()(torch.ones(4))


@pytest.mark.parametrize("entry", [{0: Dim("n")}, [Dim("n")], ({0: Dim("n")},), ([Dim("n")],)])
def test_a_single_star_argument_takes_its_entry_bare_or_in_a_sequence(entry):
    program = export(Call(torch.neg), (torch.ones(3),), dynamic_shapes=(entry,))
    assert program.module()(torch.ones(2)).tolist() == [-1, -1]


def test_strict_gives_the_same_program():
    programs = [export(nn.ReLU(), (torch.ones(1),), strict=each) for each in (False, True)]
    assert str(programs[0]) == str(programs[1])


def test_a_write_to_a_quantized_weight_is_refused():
    layer = torch.quantize(nn.Sequential(nn.Linear(4, 4)))
    model = Call(lambda x: (layer[0].weight.data.zero_(), layer(x))[1])
    with pytest.raises(NotImplementedError, match="quantized weight"):
        export(model, (torch.ones(1, 4),))


def test_decompositions_expand_composites_or_follow_a_table():
    program = export(Call(lambda x: x.softmax(0).sin()), (torch.ones(2),))
    assert targets(program)[0] == "aten.softmax.int"
    assert targets(program.run_decompositions())[0] == "aten._softmax.default"
    replaced = program.run_decompositions({torch.ops.aten.sin.default: torch.cos})
    assert targets(replaced) == ["aten.softmax.int", "aten.cos.default"]


def test_branches_and_checks_on_data_stay_in_the_graph():
    layer = nn.Linear(2, 2)

    def choose(x):
        torch._check(x.argmax().item() == 0)
        return torch.cond(x.sum() > 0, layer, torch.neg, (x,))

    module = export(Call(choose), (torch.ones(2),)).module()
    assert_close(module(torch.ones(2)), layer(torch.ones(2)))
    assert module(-torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(RuntimeError):
        module(torch.arange(2.0))


def test_an_autograd_function_is_traced_as_its_forward():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone().mul_(2)

    program = export(Call(Double.apply), (torch.ones(1),))
    assert targets(program) == ["aten.clone.default", "aten.mul.Tensor"]


def test_a_lazy_module_must_have_run():
    with pytest.raises(RuntimeError, match="weight has no size yet"):
        export(nn.LazyLinear(2), (torch.ones(1),))


def test_code_can_tell_that_it_is_being_exported():
    seen = []

    def probe(x):
        seen.append((torch.compiler.is_exporting(), torch.compiler.is_compiling()))
        return x

    export(Call(probe), (torch.ones(1),))
    probe(None)
    assert seen == [(True, True), (False, False)]


@pytest.mark.parametrize(
    ("shapes", "error"),
    [
        ({"y": None}, ValueError),
        (({2: Dim("n")},), ValueError),
        (({0: Dim("n"), 1: Dim("n")},), ConstraintViolationError),
        (({0: Dim("n", min=4)},), ConstraintViolationError),
        ((None, None), ValueError),
    ],
)
def test_bad_dynamic_shapes(shapes, error):
    with pytest.raises(error):
        export(nn.ReLU(), (torch.ones(2, 3),), dynamic_shapes=shapes)


def test_a_change_of_the_default_dtype_is_refused_and_undone():
    def halves(x):
        torch.set_default_dtype(torch.float64)
        return x.long() / 2

    with pytest.raises(NotImplementedError, match="set_default_dtype"):
        export(Call(halves), (torch.ones(2),))
    assert torch.get_default_dtype() is torch.float32
