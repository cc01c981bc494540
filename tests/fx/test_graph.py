import copy
import operator
import pickle

import pytest

import opweave as torch
from opweave import fx
from opweave.fx.passes.shape_prop import ShapeProp


def targets(graph):
    return [node.target for node in graph.nodes if node.op.startswith("call")]


def test_editing_keeps_users_and_order():
    module = fx.symbolic_trace(lambda x: torch.neg(x) + 1)
    graph = module.graph
    x, neg, add, _ = graph.nodes
    with graph.inserting_after(neg):
        product = graph.call_function(operator.mul, (x, 10))
    with pytest.raises(RuntimeError, match="used by"):
        graph.erase_node(neg)
    assert neg.replace_all_uses_with(product) == [add]
    graph.erase_node(neg)
    graph.lint()
    module.recompile()
    assert list(x.users) == [product] and len(graph.nodes) == 4 and module(2) == 21
    add.append(product)
    with pytest.raises(RuntimeError, match="not defined yet"):
        graph.lint()


def test_graph_copy_inlines_a_graph():
    inner, graph = fx.symbolic_trace(lambda x: x * 3).graph, fx.Graph()
    value = graph.placeholder("y")
    for _ in range(2):
        value = graph.graph_copy(inner, {next(iter(inner.nodes)): value})
    graph.output(value)
    assert fx.GraphModule({}, graph)(1) == 9


def test_dead_code_goes_but_writes_and_draws_stay():
    def wasteful(x):
        (x.sin() & x).cos()
        x.add_(1)
        torch.rand_like(x)
        torch.ops.aten.mul_.Tensor(x, 2)
        return x

    graph = fx.symbolic_trace(wasteful).graph
    assert graph.eliminate_dead_code() and not graph.eliminate_dead_code()
    assert targets(graph) == ["add_", torch.rand_like, torch.ops.aten.mul_.Tensor]


@pytest.mark.parametrize("text", ["a b", "x); 1/0 #", "class", "'\n", "ﬁ", "torch", "0", "self"])
def test_names_and_strings_stay_text(text):
    graph = fx.Graph()
    given, held = graph.placeholder(text), graph.get_attr(text)
    made = graph.call_function(dict, (), {text: [given, held, text, float("-inf"), torch.int8]})
    made.name = text
    graph.output(made)
    module = fx.GraphModule({text: 7}, graph, class_name=text)
    assert module(1) == {text: [1, 7, text, float("-inf"), torch.int8]}
    compile(module.print_readable(print_output=False), "readable", "exec")


def test_a_long_graph_can_be_copied_and_pickled():
    def chain(x):
        for _ in range(1500):
            x = x + 1
        return x

    module = fx.symbolic_trace(chain)
    for twin in (copy.copy(module), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin(0) == 1500 and twin.graph is not module.graph
    assert module.graph.owning_module is module


def test_interpreter_transformer_and_shape_propagation():
    class Swap(fx.Transformer):
        def call_function(self, target, args, kwargs):
            return (
                args[0] * 2 if target is torch.neg else super().call_function(target, args, kwargs)
            )

    module, x = fx.symbolic_trace(lambda x, by=1: torch.neg(x).sum(0) + by), torch.ones(3, 2)
    assert fx.Interpreter(module).run(x).tolist() == [-2, -2]
    assert Swap(module).transform()(x).tolist() == [7, 7]
    ShapeProp(module).propagate(x)
    assert module.graph.output_node().meta["tensor_meta"].shape == (2,)
    assert "sum_1: 'f32[2]' = neg.sum(0)" in module.print_readable(print_output=False)
