"""Writes, aliases, effects and gradients, which tracing ahead of time must preserve."""

import pytest

import opweave as torch
from opweave.capture.faults import CompilerFaultWarning
from opweave.compiler.aot import RUNS_BEFORE_PLANNING, aot_graph
from opweave.core import flags
from opweave.nn import functional as F
from opweave.utils._python_dispatch import TorchDispatchMode
from opweave.utils.checkpoint import checkpoint
from tests.compiler.graphs import assert_same, compiled, copies, graph_of, kernels_of


def traced(function, *examples):
    """`function` traced ahead of time, and the list that its graphs are added to."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    return aot_graph(graph_of(function, len(examples)), examples, keep), graphs


def bump(x, y):
    x[1:].add_(1)
    return x + y


def test_a_backend_sees_no_writes():
    x, y = torch.zeros(3), torch.ones(3)
    run, graphs = traced(bump, x, y)
    assert x.tolist() == [0, 0, 0]
    assert (run(x, y).tolist(), x.tolist(), x._version) == ([1, 2, 2], [0, 1, 1], 1)
    assert not any(getattr(node.target, "written", ()) for node in graphs[0].graph.nodes)


def test_overlapping_inputs_see_each_others_writes():
    run, _ = traced(bump, torch.zeros(3), torch.zeros(3))
    memory = torch.zeros(4)
    assert run(memory[:3], memory[1:]).tolist() == [1, 2, 1]
    assert run(*[torch.zeros(3)] * 2).tolist() == [0, 2, 2]


def test_outputs_show_the_inputs_own_memory():
    x = torch.zeros(7)[1:].view(2, 3)
    same, row = traced(lambda x: (x.add_(1), x.t()[1]), x)[0](x)
    row.fill_(5)
    assert same is x
    assert x.tolist() == [[1, 5, 1]] * 2


def test_outputs_that_alias_each_other_share_a_history():
    def function(x):
        y = x * 2
        return y, y[0]

    x = torch.ones(2, requires_grad=True)
    whole, first = traced(function, x)[0](x)
    first.mul_(3)
    whole.sum().backward()
    assert x.grad.tolist() == [6, 2]


def test_a_change_of_an_inputs_shape_runs_eagerly():
    x = torch.zeros(2, 3)
    run, graphs = traced(lambda x: x.t_() + 1, x)
    assert (run(x).shape, x.shape, graphs) == ((3, 2), (3, 2), [])
    assert run.kernels[0].startswith("eager: the graph changes an input's shape")


def test_errors_are_those_of_eager():
    run, _ = traced(lambda x: x[5], torch.zeros(2))
    with pytest.raises(IndexError):
        run(torch.zeros(2))


@pytest.mark.parametrize("stage", ["aot.trace_graph", "backend.read_graph", "backend.fuse"])
def test_a_fault_in_the_compiler_warns_once_and_runs_eagerly(stage, monkeypatch):
    def broken(*_):
        raise RuntimeError("no such luck")

    monkeypatch.setattr(f"opweave.compiler.{stage}", broken)
    x, y = torch.zeros(3), torch.ones(3)
    with pytest.warns(CompilerFaultWarning, match="no such luck") as caught:
        run = compiled(bump, x, y)
        sums = [run(x, y).sum().item() for _ in range(2 * RUNS_BEFORE_PLANNING)]
    assert (sums[:2], len(caught)) == ([5, 7], 1)
    assert run.kernels[0].startswith("eager: RuntimeError")


def test_nothing_is_compiled_while_a_kernel_is_replaced():
    with flags.scoped({flags.replaced_kernels: 1}):
        assert kernels_of(torch.sin, torch.ones(2))[0].startswith("eager")


def test_deterministic_calls_never_wait_for_their_plan():
    run = compiled(torch.sin, torch.ones(2))
    torch.use_deterministic_algorithms(True)
    try:
        run(torch.ones(2, dtype=torch.complex64))
    finally:
        torch.use_deterministic_algorithms(False)
    assert run.kernels == ["python: sin"]


def test_medium_precision_is_compiled():
    torch.set_float32_matmul_precision("medium")
    try:
        assert kernels_of(torch.mm, torch.ones(9, 9), torch.ones(9, 9)) == ["matmul"]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_random_numbers_match_eager():
    def function(x):
        torch.rand(3)
        return torch.rand(4), torch.rand(4), F.dropout(x), x.clone().normal_()

    run = compiled(function, torch.ones(9))
    torch.manual_seed(1)
    found = run(torch.ones(9))
    torch.manual_seed(1)
    assert_same(found, function(torch.ones(9)), 0)


def test_an_assertion_is_kept():
    run = compiled(lambda x: torch._assert_async(x > 0), torch.ones(()))
    run(torch.ones(()))
    with pytest.raises(RuntimeError):
        run(torch.zeros(()))


def test_custom_operators_may_write_and_keep_their_arguments(lib):
    kept = []
    lib.define("double_(Tensor(a!) x) -> ()")
    lib.impl("double_", lambda x: kept.append(x.mul_(2)), "CPU")
    double_ = getattr(torch.ops, lib.ns).double_

    def function(x):
        first, second = x + 1, x + 1
        double_(first)
        double_(second)
        return (first + second).softmax(0).softmax(0)

    assert kernels_of(function, torch.ones(2)).count("python: double_") == 2
    assert [each.tolist() for each in kept] == [[4, 4]] * 4


def test_gradients_and_running_statistics():
    def function(x, weight, mean, variance):
        y = F.batch_norm(F.linear(x, weight).relu_(), mean, variance, training=True)
        return F.layer_norm(y, (12,)).log_softmax(-1)

    args = torch.randn(20, 9), torch.randn(12, 9, requires_grad=True), *torch.ones(2, 12).unbind()
    own, theirs, seed = copies(args), copies(args), torch.randn(20, 12)
    run = compiled(function, *own)
    result = run(*own)
    result.backward(seed)
    function(*theirs).backward(seed)
    assert type(result.grad_fn).__name__ == "CompiledFunctionBackward"
    assert_same((own, own[1].grad), (theirs, theirs[1].grad))
    assert "softmax backward" in run.kernels


def test_an_unused_output_gives_no_gradient():
    x, y = (torch.ones(2, requires_grad=True) for _ in range(2))
    traced(lambda x, y: (x * 2, y * 3), x, y)[0](x, y)[0].sum().backward()
    assert (x.grad.tolist(), y.grad) == ([2, 2], None)


def test_a_write_to_a_saved_output_is_noticed():
    x = torch.ones(2, requires_grad=True)
    y = compiled(torch.tanh, x)(x).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_each_call_follows_its_own_modes():
    x, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    run, _ = traced(F.linear, x, weight)
    with torch.no_grad():
        assert not run(x, weight).requires_grad
    with torch.autocast("cpu"):
        assert run(x, weight).dtype is torch.bfloat16
    assert run(x, weight).requires_grad

    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watching():
        run(x, weight)
    assert torch.ops.aten.linear.default in seen


def test_other_layouts_and_numbers_get_plans_of_their_own():
    run, x = compiled(lambda x, n: x + n, torch.ones(2, 3), 1.0), torch.arange(6.0).view(3, 2).t()
    for _ in range(RUNS_BEFORE_PLANNING + 2):
        assert_same([run(x, -1.0), run(x.contiguous(), 2.0)], [x - 1, x + 2])


def test_hooks_get_only_real_tensors_and_may_change_their_layout():
    def function(x, weight):
        return (x @ weight).tanh()

    x, weight = torch.randn(12, 9), torch.randn(9, 12, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.numpy().T.copy(), lambda array: torch.from_numpy(array.T)
    )
    with hooks:
        result = compiled(function, x, weight)(x, weight)
    found, expected = (torch.autograd.grad(y.sum(), weight) for y in (result, function(x, weight)))
    assert type(result.grad_fn).__name__ == "CompiledFunctionBackward"
    assert_same(found, expected)


def test_a_checkpoint_draws_the_same_numbers_again():
    x = torch.ones(64, requires_grad=True)
    y = traced(lambda x: checkpoint(F.dropout, x, use_reentrant=False), x)[0](x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_tracing_leaves_no_fake_in_the_autocast_cache():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    with torch.no_grad(), torch.autocast("cpu"):
        assert traced(lambda x: layer(x), x)[0](x).tolist() == layer(x).tolist()


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.copy_(x.sin())])
def test_a_write_to_an_expanded_tensor_is_the_programs_error_and_no_fault(write):
    with pytest.raises(RuntimeError, match="more than one element"):
        torch.compile(lambda x: write(x.cos().expand(2, 3)))(torch.ones(3))
