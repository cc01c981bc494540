"""Stances, settings, options and directives are honoured or refused."""

import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest

import opweave as torch
from opweave import nn
from opweave.compiler import config, is_compiling, registry, set_stance
from tests.capture.support import compiled, plain

X = torch.arange(3.0)
exc = torch._dynamo.exc


def probe(**options):
    return compiled(lambda x: (x + 1, is_compiling()), **options)


def answers(function, *sizes):
    return [function(torch.ones(size))[1] for size in sizes]


@pytest.mark.parametrize(
    ("stance", "cold", "graphs", "warm"),
    [
        ("default", [True, True, True], 2, [True, True]),
        ("force_eager", [False, False, False], 0, [False, False]),
        ("eager_on_recompile", [False, False, False], 0, [True, False]),
        ("eager_then_compile", [False, True, True], 1, [True, True]),
        ("aot_eager_then_compile", [True, True, True], 1, [True, True]),
    ],
)
def test_stances(stance, cold, graphs, warm):
    fresh, used = probe(), probe()
    answers(used, 2)
    with set_stance(stance):
        assert (answers(fresh, 2, 3, 4), len(fresh.graphs)) == (cold, graphs)
        assert answers(used, 2, 3) == warm
    assert answers(fresh, 5) == answers(used, 5) == [True]


def test_a_stance_as_a_call_and_as_a_decorator():
    fast = probe()
    eager = set_stance("force_eager")(lambda: answers(fast, 2))
    assert (answers(fast, 2), eager(), answers(fast, 2)) == ([True], [False], [True])
    set_stance("fail_on_recompile")
    try:
        assert answers(fast, 2) == [True]
        with pytest.raises(RuntimeError, match=r"(?s)fail_on_recompile.*x is float32\[2\]"):
            answers(fast, 3)
    finally:
        set_stance("default")
    assert answers(fast, 3) == [True]


def test_a_forced_backend():
    fast, graphs = probe(), []
    with set_stance(force_backend=lambda graph, inputs: graphs.append(graph) or graph):
        assert answers(fast, 2, 2) == [True, True]
    assert (len(graphs), len(fast.graphs)) == (1, 0)
    for options in ({"stance": "quick"}, {"stance": "force_eager", "force_backend": "eager"}):
        with pytest.raises(RuntimeError, match="stance"):
            set_stance(**options)


@pytest.mark.parametrize(
    ("settings", "expected", "graphs"),
    [
        ({"disable": True}, [False] * 3, 0),
        ({"cache_size_limit": 1}, [True, False, False], 1),
        ({"accumulated_cache_size_limit": 1}, [True, False, False], 1),
        ({"automatic_dynamic_shapes": False}, [True] * 3, 3),
        ({"assume_static_by_default": False}, [True] * 3, 1),
        ({"verbose": True, "optimize_ddp": False}, [True] * 3, 2),
    ],
)
def test_settings(settings, expected, graphs):
    fast, before = probe(), dict(vars(config))
    with torch._dynamo.config.patch(settings):
        assert (answers(fast, 2, 3, 4), len(fast.graphs)) == (expected, graphs)
    assert vars(config) == before


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"error_on_recompile": True}, exc.RecompileError),
        ({"recompile_limit": 1, "fail_on_cache_limit_hit": True}, exc.FailOnRecompileLimitHit),
        ({"verbose": True, "replay_side_effects": False}, NotImplementedError),
        ({"recompile_limit": "many"}, TypeError),
        ({"recompile_limt": 1}, AttributeError),
    ],
)
def test_settings_that_raise(settings, error):
    with pytest.raises(error), config.patch(**settings):
        answers(probe(), 2, 3)
    assert not config.verbose


def test_values_from_data_stay_in_the_graph_when_asked():
    def function(x):
        y = x * x.sum().item() + float(x.max()) * int(x[1])
        return y[y > 3].sum() + (1 if y.min().item() > 0 else 2)

    counts = []
    for numbers, sizes in ((False, False), (True, False), (True, True)):
        with config.patch(capture_scalar_outputs=numbers, capture_dynamic_output_shape_ops=sizes):
            fast = compiled(function)
            assert plain(fast(X)) == plain(function(X))
            counts.append(len(fast.graphs))
            assert plain(fast(X - 1)) == plain(function(X - 1))
    assert counts[0] > counts[1] > counts[2] == 2


def test_a_backend_that_fails(caplog):
    fast = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: 1 / 0)
    with pytest.raises(exc.BackendCompilerFailed) as caught:
        fast(X)
    assert type(caught.value.inner_exception) is ZeroDivisionError
    assert plain(config.patch("suppress_errors", True)(fast)(X)) == plain(X + 1)
    assert "ZeroDivisionError" in caplog.text


def test_the_environment_turns_compiling_off(monkeypatch):
    code = (
        "import torch, torch._dynamo.config as config; assert config is torch.compiler.config;"
        "from torch._dynamo.config import patch;"
        "print(torch.compile(torch.compiler.is_compiling)())"
    )
    command = [sys.executable, "-m", "opweave", "run", "-c", code]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    assert subprocess.check_output(command, env=environment, text=True) == "False\n"
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert torch.compile(model := nn.ReLU()) is model


def test_options():
    real = {
        "max-autotune": True,
        "triton.cudagraphs": False,
        "cpp.threads": 2,
        "nan_asserts": False,
    }
    assert plain(torch.compile(torch.neg, backend="eager", options=real)(X)) == plain(-X)
    with pytest.raises(RuntimeError, match="max_autotun: did you mean max_autotune"):
        torch.compile(torch.neg, options={"max_autotun": True})
    with pytest.raises(NotImplementedError, match="post_grad_custom_post_pass"):
        torch.compile(torch.neg, options={"post_grad_custom_post_pass": print})
    with pytest.raises(NotImplementedError, match="shapes_spec"):
        torch.compile(torch.neg, shapes_spec={})


def test_a_limit_and_a_name_of_its_own(caplog):
    assert answers(probe(recompile_limit=1, name="tiny"), 2, 3) == [True, False]
    assert "tiny has reached the recompile limit of 1" in caplog.text


def test_each_set_of_keywords_has_its_own_limit(caplog):
    fast = compiled(lambda x, **extra: (x + len(extra), is_compiling()), recompile_limit=1)
    with config.patch(log_recompiles=True):
        assert [fast(X, **{name: 0})[1] for name in "abca"] == [True] * 4
    assert "'b' is new, 'a' is missing" in caplog.text and "reached" not in caplog.text
    assert [fast(X[1:], **{name: 0})[1] for name in "aad"] == [False, False, True]
    assert caplog.text.count("reached") == 1


def test_default_and_tagged_backends(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(registry.BUILT_IN))
    monkeypatch.setattr(registry, "_default", "inductor")
    torch.compiler.register_backend(lambda graph, inputs: lambda x: (x * 7,), "odd", ["debug"])
    assert "odd" in {*torch.compiler.list_backends(())} - {*torch.compiler.list_backends()}
    torch.compiler.set_default_backend("odd")
    assert torch.compiler.get_default_backend() == "odd"
    assert plain(torch.compile(lambda x: -x)(X)) == plain(X * 7)


def test_disabling_one_frame_still_compiles_what_it_calls():
    class Layer(nn.Module):
        @torch.compiler.disable(recursive=False, reason="mine")
        def forward(self, x, *, times=2):
            for _ in range(times):
                x, inside = inner(x.cos())
            return x, inside, is_compiling()

    def inner(x):
        return x.sin(), is_compiling()

    layer = Layer()
    fast = compiled(lambda x: layer(x.abs()))
    assert plain(fast(X)) == plain(fast(X)) == plain((layer(X)[0], True, False))
    names = [[x.name for x in each.graph.nodes if x.op == "call_method"] for each in fast.graphs]
    assert names == [["abs_1"], ["sin"]] and layer(X)[1:] == (False, False)
    with pytest.raises(exc.Unsupported, match="forward: mine"):
        compiled(layer, fullgraph=True)(X)


def closure(held):
    return lambda x: x + held


def recursive(held):
    class Holder:
        def add(self, x, depth):
            return function(x + held, depth - 1)

    def function(x, depth=1):
        return Holder().add(x, depth) if depth else x

    return function


def own_globals(held):
    exec("def function(x): return x + held", scope := {"held": held})
    return scope["function"]


@pytest.mark.parametrize("make", [closure, recursive, own_globals])
def test_a_compiled_function_is_freed(make):
    function = make(held := torch.ones(3))
    reference = weakref.ref(held)
    assert plain(torch.compile(function, fullgraph=True)(X)) == plain(X + 1)
    del function, held
    gc.collect()
    assert reference() is None


def test_a_module_whose_identity_matters_is_freed():
    class Keyed(nn.Module):
        def forward(self, x):
            return x + {self: 1}[self]

    reference = weakref.ref(model := Keyed())
    assert plain(compiled(model, fullgraph=True)(X)) == plain(X + 1)
    del model
    gc.collect()
    assert reference() is None


def test_compiling_again_finds_the_graphs_unless_isolated():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, function = [], closure(1)
    for isolates in (False, False, True):
        torch.compile(function, backend=backend, isolate_recompiles=isolates)(X)
    assert len(graphs) == 2 and b"opweave" not in pickle.dumps(vars(function))


def test_a_closure_that_is_an_argument_is_not_kept():
    fast, function = compiled(lambda f, x: f(x)), closure(1)
    reference = weakref.ref(function)
    fast(function, X)
    del function
    gc.collect()
    assert reference() is None
