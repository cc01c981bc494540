"""Whatever a graph relied on is noticed when it changes, and nothing else recompiles."""

import collections.abc
import contextvars
import functools
import operator
import os
import types

import pytest

import opweave as torch
from opweave import nn
from opweave.capture import memo
from opweave.compiler.directives import mark_dynamic, mark_static
from tests.capture.support import compiled, outcome, plain

SCALE = 2
X = torch.arange(3.0)


@pytest.fixture(autouse=True, params=["in full", "memo"])
def checking(request, monkeypatch):
    if request.param == "memo":
        monkeypatch.setattr(memo, "FEWEST_GUARDS", 0)
        monkeypatch.setattr(memo, "FIRST_WAIT", 0)


def agree(function, *changes, args=(X,)):
    """Each change makes a difference, and the compiled function follows it."""
    fast, seen = compiled(function, fullgraph=True), [None]
    for change in (lambda: None, *changes):
        change()
        seen.append(outcome(function, *args))
        for _ in range(3):  # which leaves a memo for the next change to upset
            assert outcome(fast, *args) == seen[-1] != seen[-2]


def test_globals_builtins_and_closures(monkeypatch):
    cell = [1]

    def rebind():
        nonlocal cell
        cell = [5, 6]

    agree(
        lambda x: abs(x - 1) * SCALE + sum(cell),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3),
        lambda: monkeypatch.setitem(globals(), "abs", torch.neg),
        lambda: cell.append(2),
        rebind,
    )


def test_attributes_of_instances_classes_and_bases():
    class Base:
        offset = 1

        def shift(self, x):
            return x + self.offset + getattr(self, "more", 0)

    class Derived(Base):
        pass

    thing = Derived()
    agree(
        lambda x: thing.shift(x),
        lambda: setattr(Base, "offset", 2),
        lambda: setattr(Derived, "offset", 3),
        lambda: setattr(thing, "offset", 4),
        lambda: setattr(Derived, "offset", property(lambda self: 50)),
        lambda: setattr(Derived, "__getattr__", lambda self, name: 7),
        lambda: setattr(thing, "shift", torch.neg),
    )


def test_code_and_defaults_of_functions():
    def inner(x, a=1, *, b=1):
        return x + a + b

    agree(
        lambda x: inner(x),
        lambda: setattr(inner, "__defaults__", (2,)),
        lambda: inner.__kwdefaults__.update(b=5),
        lambda: setattr(inner, "__code__", (lambda x, a, *, b: x * a * b).__code__),
    )


def test_registered_classes_caches_and_environment(monkeypatch):
    class Thing:
        pass

    class Abstract(collections.abc.Sized):
        pass

    variable, amounts = contextvars.ContextVar("amount", default=0), [1, 2]
    cached = functools.lru_cache(lambda: amounts.pop())

    def function(x):
        given = int(os.environ.get("OPWEAVE_TEST_AMOUNT", "0")) + variable.get() + cached()
        return x + given + isinstance(Thing(), Abstract)

    agree(
        function,
        lambda: Abstract.register(Thing),
        lambda: monkeypatch.setenv("OPWEAVE_TEST_AMOUNT", "10"),
        lambda: variable.set(100),
        cached.cache_clear,
    )


def test_modules():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0))
    handles = []
    agree(
        model,
        model.eval,
        lambda: model[0].weight.data.add_(1),
        lambda: setattr(model[0], "bias", nn.Parameter(torch.ones(3))),
        lambda: model.requires_grad_(False),
        lambda: handles.append(model[0].register_forward_hook(lambda m, args, y: y * 2)),
        lambda: model.register_forward_pre_hook(lambda m, args: args[0] + 1),
        lambda: handles[0].remove(),
        lambda: model.append(nn.Tanh()),
    )


@pytest.mark.parametrize(
    "values",
    [
        (1, True, 1.0, None, "1", 2**70, 1j),
        (0.0, -0.0, float("nan"), float("inf"), 1.5, 2.5, -0.0),
        ([1], (1,), [1, 1], [[1]], {1: 1}, {True: 1}, {1}),
        (X, X.double(), X[None], X[:2], X.expand(2, 3).t(), X.clone().requires_grad_()),
    ],
)
def test_arguments(values):
    def function(x, value):
        is_number = isinstance(value, int | float)
        return x * value if is_number else x + 1, [value], type(value).__name__

    fast = compiled(function)
    for value in values * 2:
        assert outcome(fast, X, value) == outcome(function, X, value)


def test_modes_and_flags():
    def function(x):
        with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
            narrow = x @ x
        with torch.inference_mode():
            made = x + 1
        return x @ x, narrow, torch.zeros(1), torch.is_grad_enabled(), made.is_inference()

    fast, x = compiled(function, fullgraph=True), torch.ones(2, 2, requires_grad=True)
    for mode in (
        torch.enable_grad(),
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast("cpu"),
    ):
        with mode:
            assert plain(fast(x)) == plain(function(x))
    torch.set_default_dtype(torch.float64)
    try:
        assert fast(x)[2].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_aliases_among_objects():
    def function(a, b, x):
        a.items.append(x + 1)
        a.value = x * 2
        return b.value + len(b.items)

    def space():
        return types.SimpleNamespace(value=X, items=[])

    fast = compiled(function, fullgraph=True)
    assert fast(space(), space(), X).tolist() == [0, 1, 2]
    assert fast(one := space(), one, X).tolist() == [1, 3, 5]
    first, second = space(), space()
    second.items = first.items
    assert fast(first, second, X).tolist() == [1, 2, 3]


def test_aliases_among_tensors():
    fast = compiled(lambda a, b: a + 1 if a is b else a - b, fullgraph=True)
    assert [fast(X, each).tolist() for each in (X + 1, X, X * 0)] == [
        [-1] * 3,
        [1, 2, 3],
        [0, 1, 2],
    ]


def test_keys_are_not_code():
    key = "']) or __import__('os').abort() #\n\"{0}"
    holder = types.SimpleNamespace(**{key: X.clone()})
    fast = compiled(lambda table: table[key] + getattr(holder, key), fullgraph=True)
    assert [fast({key: X})[2].item(), fast({key: -X})[2].item(), len(fast.graphs)] == [4, 0, 1]


def test_equal_objects_and_unread_values_do_not_recompile():
    log = []

    def function(options, x):
        log.append(x * options.scale)
        return options.activation(x)

    fast = compiled(function, fullgraph=True)
    for name in "abc":
        fast(types.SimpleNamespace(scale=2, name=name, activation=lambda x: -x), X.clone())
    assert len(fast.graphs) == 1 and plain(log) == plain([X * 2] * 3)


def sized(x, count, rate):
    return x.reshape(-1)[1:].sum() * rate + count, x.shape[0] * count, rate / 2, x.new_ones(len(x))


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1), (False, 5)])
def test_what_changes_becomes_symbolic(dynamic, graphs):
    fast = compiled(sized, dynamic=dynamic, fullgraph=True)
    for n in range(2, 7):
        args = torch.ones(n, 2), n * 3, n / 4
        assert plain(fast(*args)) == plain(sized(*args))
    assert len(fast.graphs) == graphs


def test_a_branch_on_a_symbol_is_guarded():
    fast = compiled(lambda x: x + 1 if len(x) % 2 else x * 3, dynamic=True)
    assert [fast(torch.ones(n))[0].item() for n in (2, 3, 4, 5)] == [3, 2, 3, 2]
    assert len(fast.graphs) == 2


@pytest.mark.parametrize("densify", [torch.Tensor.contiguous, torch.Tensor.flatten])
def test_a_size_of_one_turns_a_copy_into_a_view(densify):
    def function(x):
        dense = densify(x.t()).add_(1)
        return x + 0, dense, x.t().is_contiguous()

    fast = torch.compile(function, backend="aot_eager", dynamic=True)
    for rows in (2, 1, 3, 0):
        assert plain(fast(torch.zeros(rows, 2))) == plain(function(torch.zeros(rows, 2)))


def test_marks():
    fast = compiled(lambda x: x.sum(0))
    mark_dynamic(first := torch.ones(2, 3), 0, max=9)
    assert [fast(x)[0].item() for x in (first, torch.ones(9, 3))] == [2, 9]
    assert len(fast.graphs) == 1
    assert fast(torch.ones(10, 3))[0].item() == 10 and len(fast.graphs) == 2
    with pytest.raises(ValueError, match="outside the range"):
        mark_dynamic(first, 1, min=4)
    fast = compiled(lambda x: x.sum(0), dynamic=True)
    mark_static(first, 0)
    fast(first)
    assert type(next(iter(fast.graphs[0].graph.nodes)).meta["val"].shape[0]) is int


def test_the_recompile_limit_and_the_log(caplog, monkeypatch):
    monkeypatch.setattr(torch.compiler.config, "recompile_limit", 2)
    monkeypatch.setattr(torch.compiler.config, "log_recompiles", True)
    fast = compiled(lambda x, word: x + len(word))
    assert [fast(X, "a" * n)[0].item() for n in range(5)] == [0, 1, 2, 3, 4]
    assert len(fast.graphs) == 2
    assert "word == ''" in caplog.messages[0] and "recompile limit of 2" in caplog.messages[1]
    strict = compiled(lambda x, word: x + len(word), fullgraph=True)
    with pytest.raises(RuntimeError, match="recompile limit"):
        [strict(X, "a" * n) for n in range(3)]


def test_a_cache_that_was_made_from_the_first_input_is_expected_to_grow():
    fast = compiled(lambda x, cache: x if cache is None else torch.cat([cache, x]), fullgraph=True)
    cache = fast(torch.ones(5), None)
    for _ in range(3):
        cache = fast(torch.ones(2), cache)
    assert (len(cache), len(fast.graphs)) == (11, 1)


def test_many_sizes_that_change_together_share_a_symbol_until_they_part():
    fast = compiled(lambda layers: [each * 2 for each in layers], fullgraph=True)
    for lengths in [[2] * 6, [3] * 6, [9] * 6, [2, 3, 4, 5, 6, 7], [7, 7, 3, 3, 9, 2]]:
        assert [len(each) for each in fast([torch.ones(n) for n in lengths])] == lengths
    assert [len(graph.shape_env.symbols) for graph in fast.graphs] == [0, 1, 6]


def written(x):
    y = x + 0
    y[0] = 9
    return y


def incremented(x):
    y = x * 1
    y += 1
    return y


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("__add__", lambda x: x + 1),
        ("__rsub__", lambda x: 1 - x),
        ("__lt__", lambda x: x < 1),
        ("__gt__", lambda x: operator.lt(1, x)),
        ("__neg__", lambda x: -x),
        ("__iadd__", incremented),
        ("__getitem__", lambda x: x[1]),
        ("__setitem__", written),
        ("__iter__", lambda x: [*x]),
        ("__reversed__", lambda x: reversed(x)),
        ("relu", lambda x: x.relu()),
    ],
)
def test_a_patched_method_of_tensors(monkeypatch, name, function):
    def patched(self, *others):
        if name == "__setitem__":
            return self.fill_(factor[0])
        return iter([self.mul(factor[0])]) if name == "__iter__" else self.mul(factor[0])

    factor = [5]
    agree(
        function,
        lambda: monkeypatch.setattr(torch.Tensor, name, patched),
        lambda: factor.insert(0, 7),
        monkeypatch.undo,
    )


def test_a_patched_property_and_a_method_that_was_saved(monkeypatch):
    relu = torch.Tensor.relu
    fast = compiled(lambda x: relu(x[None].T))
    fast(X)
    monkeypatch.setattr(torch.Tensor, "relu", torch.Tensor.neg)
    assert plain(fast(X)) == plain(X[:, None])
    monkeypatch.setattr(torch.Tensor, "T", property(lambda self: self * 2))
    assert plain(fast(X)) == plain(X[None] * 2)


def test_a_patch_that_one_of_our_functions_uses(monkeypatch):
    def function(x):
        return nn.functional.normalize(x, dim=0)

    fast = torch.compile(function, backend="aot_eager")
    before = plain(fast(X))
    for patch in (torch.Tensor.mul, torch.Tensor.add):
        monkeypatch.setattr(torch.Tensor, "__truediv__", patch)
        assert plain(fast(X)) == plain(function(X)) != before


def test_a_quantized_weight_stays_live():
    layer = torch.quantize(nn.Linear(3, 4, bias=False))
    assert plain(compiled(lambda x: layer.weight @ x, fullgraph=True)(X)) == plain(layer.weight @ X)
    compiled(lambda: layer.weight)().data.fill_(1)
    assert layer(X).tolist() == pytest.approx([3] * 4)
    assert not compiled(lambda x: (layer.weight.data.zero_(), layer(x))[1])(X).any()
