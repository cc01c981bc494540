import copy
import pickle

import pytest

import opweave as torch
from opweave import nn
from opweave.compat._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from opweave.core.dispatch.script_objects import deregister_fake_class, register_fake_class
from opweave.fake import FakeTensor
from opweave.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten
every_mode = pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])


def targets(module):
    return [node.target for node in module.graph.find_nodes(op="call_function")]


def close(a, b):
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-5)


@every_mode
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_trees_parameters_and_literals(mode, pre_dispatch):
    layer = nn.Linear(3, 2)

    def f(batch):
        total = torch.tensor([1.0, 2.0])
        total += layer(batch["x"].flatten(1)).max(0).values * torch.tensor(2).item()
        return {"total": total, "rest": (batch["y"][0], None)}

    traced = make_fx(f, tracing_mode=mode, pre_dispatch=pre_dispatch)(
        {"x": torch.randn(4, 3), "y": [torch.ones(1)]}
    )
    assert (aten.flatten.using_ints in targets(traced)) == pre_dispatch
    assert {*traced.parameters()} == {*layer.parameters()}
    assert all("val" in node.meta for node in traced.graph.nodes if node.op != "output")
    batch = {"x": torch.randn(4, 3), "y": [torch.zeros(1)]}
    for twin in (traced, traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert close(twin(batch)["total"], f(batch)["total"])
        assert twin(batch)["rest"][0] is batch["y"][0]


def test_sizes_of_one_stay_dynamic():
    def f(x, count):
        rows, columns = x.shape
        flat = (x + x.mean(-1, keepdim=True) * torch.arange(columns)).reshape(rows * columns)
        return torch.cat([flat, x.new_ones(count + 1)]) / columns**0.5

    traced = make_fx(f, tracing_mode="symbolic")(torch.ones(1, 1), 1)
    assert aten.sym_size.int in targets(traced) and not traced.shape_env.replacements
    value = traced.graph.output_node().args[0].meta["val"]
    assert isinstance(value, FakeTensor) and str(value.shape[0]).count("s") == 3
    x = torch.randn(3, 5)
    assert close(traced(x, 4), f(x, 4))


def test_sizes_are_read_before_they_change():
    def f(x):
        rows = x.shape[0]
        return x.t_().new_ones(rows)

    assert make_fx(f, tracing_mode="symbolic")(torch.ones(2, 3))(torch.ones(4, 5)).shape == (4,)


def test_data_dependent_sizes_and_values():
    def f(x):
        kept = x[x > 0]
        return kept.new_ones(kept.shape[0] * 2) * x.max().item() + (x.sum() > 0).item()

    traced = make_fx(f, tracing_mode="symbolic")(torch.ones(2))
    assert traced(torch.tensor([-9.0, 3.0, -1.0])).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="example's data"):
        make_fx(f)(torch.ones(2))


@every_mode
def test_a_tensor_given_twice_is_two_inputs(mode):
    x = torch.ones(2)
    assert make_fx(torch.sub, tracing_mode=mode)(x, x)(x * 3, x).tolist() == [2, 2]


@every_mode
def test_backward_and_transforms_are_traced(mode):
    def loss(x):
        return (x.softmax(-1) @ x.t()).tanh().sum()

    def by_autograd(x):
        return torch.autograd.grad(loss(x), x)[0]

    x = torch.randn(*((4, 5) if mode == "symbolic" else (2, 3)), requires_grad=True)
    for f in (by_autograd, torch.func.grad(loss), torch.vmap(torch.func.grad(torch.norm))):
        traced = make_fx(f, tracing_mode=mode)(torch.randn(2, 3, requires_grad=True))
        assert close(traced(x), f(x))


def test_decompositions_replace_operators():
    table = {aten.silu.default: lambda x: x * x.sigmoid()}
    traced = make_fx(nn.functional.silu, table)(torch.ones(2))
    assert targets(traced) == [aten.sigmoid.default, aten.mul.Tensor]


def test_pre_dispatch_keeps_what_no_grad_cut_off():
    def f(x):
        with torch.no_grad():
            scale = x * 2
        return (x * scale).sum()

    x = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(make_fx(f, pre_dispatch=True)(x)(x), x)[0].tolist() == [2, 2]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_the_functional_mode_removes_writes(pre_dispatch):
    def f(x):
        with FunctionalTensorMode(pre_dispatch):
            y = FunctionalTensor.to_functional(x)
            y[0].add_(torch.tensor([1.0, 2.0]).mul_(y[1]))
            return y.from_functional()

    traced = make_fx(f, tracing_mode="fake", pre_dispatch=pre_dispatch)(x := torch.ones(2, 2))
    assert not any(op._schema.is_mutable for op in targets(traced))
    assert traced(x).tolist() == [[2, 3], [1, 1]] and x.tolist() == [[1, 1], [1, 1]]


def test_script_objects_are_traced_through_their_fakes(lib):
    class Stack(torch.ScriptObject, name=f"{lib.ns}::Stack"):
        def __init__(self, items=()):
            self.items = list(items)

        @classmethod
        def __obj_unflatten__(cls, state):
            return cls(**dict(state))

        def push(self, x):
            self.items.append(x * 2)

    register_fake_class(f"{lib.ns}::Stack", Stack)
    lib.define(f"pop(__torch__.torch.classes.{lib.ns}.Stack stack) -> Tensor")
    pop = getattr(torch.ops, lib.ns).pop.default
    lib.impl("pop", lambda stack: stack.items.pop(), "CompositeExplicitAutograd")
    pop.py_impl(torch.DispatchKey.Meta)(lambda stack: stack.wrapped_obj.items.pop())

    def f(stack, x):
        stack.push(x)
        stack.push(x + 1)
        pop(stack)
        return pop(stack)

    traced = make_fx(f, tracing_mode="fake")(example := Stack(), torch.ones(2))
    deregister_fake_class(f"{lib.ns}::Stack")
    assert not traced.graph.eliminate_dead_code() and example.items == []
    assert traced(Stack(), torch.tensor([3.0, 4.0])).tolist() == [6, 8]


@every_mode
def test_pre_dispatch_does_not_freeze_what_a_composite_saved(mode, lib):
    lib.define("wave(Tensor x) -> Tensor")
    lib.impl("wave", lambda x: (x * 2).sin(), "CompositeImplicitAutograd")

    def f(x):
        return torch.autograd.grad(getattr(torch.ops, lib.ns).wave(x).sum(), x)

    with pytest.raises(NotImplementedError, match="inside a composite"):
        make_fx(f, tracing_mode=mode, pre_dispatch=True)(torch.ones(2, requires_grad=True))


def test_indices_may_come_from_data():
    def f(x, at):
        return x[at.item() :].sum() + x[at.item()]

    traced = make_fx(f, tracing_mode="symbolic")(torch.ones(3), torch.tensor(0))
    assert [traced(torch.arange(5.0), torch.tensor(at)).item() for at in (1, -2)] == [11, 10]


def test_a_fake_backward_pass_leaves_real_parameters_alone():
    layer = nn.Linear(2, 1)

    def step(x):
        layer(x).sum().backward()
        return layer.weight.grad

    traced = make_fx(step, tracing_mode="symbolic")(torch.ones(1, 2))
    assert layer.weight.grad is None and traced(torch.ones(3, 2)).tolist() == [[3, 3]]


def test_a_trace_at_size_one_lays_results_out_as_larger_sizes_do():
    def f(x):
        return (x.transpose(0, 1) + 1).reshape(-1)

    x = torch.randn(3, 4, 2)
    assert close(make_fx(f, tracing_mode="symbolic")(torch.ones(1, 1, 2))(x), f(x))


def test_the_gradient_of_a_broadcast_does_not_pin_a_batch_of_one():
    bias = torch.ones(1, 2, requires_grad=True)
    trace = make_fx(lambda x: torch.autograd.grad((x + bias).sum(), bias), tracing_mode="symbolic")
    assert trace(torch.ones(1, 2))(torch.ones(3, 2))[0].tolist() == [[3, 3]]


def test_attention_keeps_heads_inside_positions_as_it_does_eagerly():
    def f(x):
        heads = x.transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return y.flatten(2).sum() + torch.autograd.grad(y.sum(), x)[0].flatten(2)

    x, example = (torch.randn(*size, 3, 4, requires_grad=True) for size in ((2, 5), (1, 1)))
    assert close(make_fx(f, tracing_mode="symbolic")(example)(x), f(x))


def test_a_symbolic_trace_refuses_sizes_that_take_another_branch():
    def function(xs, count):
        return xs["x"] * 2 if xs["x"].shape[0] > count else xs["x"]

    traced = make_fx(function, tracing_mode="symbolic")({"x": torch.ones(3)}, 2)
    for module in (traced, copy.deepcopy(traced)):
        assert module({"x": torch.ones(2)}, 1).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="assumes"):
            module({"x": torch.ones(2)}, 2)
