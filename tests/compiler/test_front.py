import copy
import pickle

import pytest

import opweave as torch
from opweave import nn
from opweave.compiler import registry
from tests.capture.support import compiled, plain

X = torch.arange(3.0)


def test_a_compiled_module_is_the_plain_one():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
    fast = torch.compile(model, backend="eager").eval()
    assert list(fast.state_dict()) == list(dict(fast.named_parameters())) == ["0.weight", "0.bias"]
    assert not (model.training or fast.training) and len(fast) == 2 and fast._orig_mod is model
    fast.note = "shared"
    parent, other = nn.Sequential(fast), nn.Sequential(nn.Sequential(nn.Linear(3, 2)))
    parent.load_state_dict(other.state_dict())
    assert model.note == "shared" and plain(parent(X)) == plain(other(X))
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert twin._orig_mod is not model and plain(twin(X)) == plain(model(X))


def test_keys_that_pytorch_saved_from_compiled_modules_load():
    def model():
        return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))

    def wrapped(prefix):
        return {prefix + key: value for key, value in saved.items()}

    saved = model().state_dict()
    for target, prefix in (
        (torch.compile(model()), "_orig_mod."),
        (nn.ModuleDict({"a": torch.compile(model())}), "a._orig_mod."),
        (torch.compile(nn.ModuleDict({"a": torch.compile(model())})), "_orig_mod.a._orig_mod."),
    ):
        assert not any(target.load_state_dict(given := wrapped(prefix)))
        assert plain([*target.state_dict().values()]) == plain([*saved.values()])
        assert list(given) == list(wrapped(prefix))
    both = torch.compile(model()).load_state_dict(saved | wrapped("_orig_mod."), strict=False)
    assert both.unexpected_keys == list(wrapped("_orig_mod."))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_cumulative_average_is_one_graph(backend):
    norm, batches = nn.BatchNorm1d(3, momentum=None), torch.randn(4, 8, 3)
    fast = torch.compile(norm, backend=backend, fullgraph=True)
    for batch in batches:
        fast(batch)
    torch.testing.assert_close(norm.running_mean, batches.mean((0, 1)))
    torch.testing.assert_close(norm.running_var, batches.var(1).mean(0))


def test_module_compile_works_in_place():
    graphs, model = [], nn.Linear(3, 2)
    want = model(X)
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert plain(model(X)) == plain(want) and len(graphs) == 1
    assert plain(compiled(lambda x: model(x), fullgraph=True)(X)) == plain(want)


def test_decorated_methods_and_reset():
    graphs = []

    class Scaler:
        factor = 2

        @torch.compile(backend=lambda graph, inputs: graphs.append(inputs) or graph)
        def apply(self, x):
            """Scale."""
            return x * self.factor

    assert [Scaler().apply(X)[1].item() for _ in range(2)] == [2, 2] and len(graphs) == 1
    assert graphs[0][0] is X and Scaler.apply.__doc__ == "Scale."
    torch.compiler.reset()
    Scaler().apply(X)
    assert len(graphs) == 2


def test_directives():
    calls = []
    outside = torch.compiler.disable(lambda x: x * 10 + torch.compiler.is_compiling())
    whole = torch.compiler.allow_in_graph(lambda x: x.sin().cos())
    constant = torch.compiler.assume_constant_result(lambda: calls.append(1) or 4)
    fast = compiled(lambda x: whole(outside(x + torch.compiler.is_compiling())) * constant())
    for _ in range(2):
        assert plain(fast(X)) == plain(whole((X + 1) * 10) * 4)
    assert whole in [node.target for node in fast.graphs[1].graph.nodes] and len(calls) == 1
    assert not torch.compiler.is_compiling()


def test_backends_by_name(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(registry.BUILT_IN))

    @torch.compiler.register_backend
    def scaled(graph, inputs, options):
        return lambda *args: [each * options["by"] for each in graph(*args)]

    assert torch.compiler.list_backends() == ["aot_eager", "eager", "inductor", "scaled"]
    assert torch.compile(torch.neg, backend="scaled", options={"by": 3})(X)[1].item() == -3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "absent"}, "Invalid backend: 'absent'"),
        ({"mode": "quick"}, "mode='quick'"),
        ({"mode": "default", "options": {}}, "not both"),
        ({"backend": lambda graph, inputs: 3}, "must return a callable"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, **options)(X)
