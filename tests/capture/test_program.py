"""Graph breaks, side effects, errors, and what a graph may hold."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import opweave as torch
from opweave import nn
from opweave.backends.cuda import SDPAParams
from opweave.capture import tracer
from opweave.nn.attention import SDPBackend, sdpa_kernel
from tests.capture.support import compiled, plain

COUNTER = 0
X = torch.arange(3.0)


def calls(graph):
    return [node.name for node in graph.graph.nodes if node.op.startswith("call_")]


def test_capture_resumes_inside_a_nested_call(capsys):
    def inner(x):
        print("seen", x.sum().item())
        return x.cos()

    fast = compiled(lambda x: inner(x.abs()).sin())
    for n in range(6):
        assert plain(fast(X + n)) == plain((X + n).cos().sin())
    assert [calls(each) for each in fast.graphs] == [["abs_1", "sum_1"], ["cos", "sin"]]
    assert capsys.readouterr().out.splitlines() == [f"seen {3.0 * n}" for n in range(1, 7)]


def test_layers_with_a_break_share_their_graphs():
    class Noisy(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.relu() if y.isfinite().all() else y

    model = nn.Sequential(*(Noisy(3, 3) for _ in range(12)))
    fast = compiled(model)
    assert plain(fast(X)) == plain(model(X))
    assert len(fast.graphs) <= 4


def test_fullgraph_names_the_line_and_the_reason():
    def function(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(torch._dynamo.exc.Unsupported) as caught:
        compiled(function, fullgraph=True)(X)
    line = function.__code__.co_firstlineno + 1
    for part in ("depends on a tensor's data", f"{__file__}:{line}", "x + 1 if x.sum() > 0"):
        assert part in str(caught.value)


def test_fullgraph_keeps_values_from_data():
    def function(x):
        count = (x > 0).sum().item()
        return x[x > 0] * count + torch.ones(count), count + 1

    fast = compiled(function, fullgraph=True)
    for x in (X, X + 1, -X):
        assert plain(fast(x)) == plain(function(x))
    assert len(fast.graphs) == 1


def test_side_effects_happen_once_and_in_order():
    def function(x, log, table):
        global COUNTER
        COUNTER += 1
        table["b"] = fresh = [x + 1]
        del table["a"]
        table["a"] = fresh
        log.append(fresh)
        fresh.append(fresh)
        log.insert(0, "first")

    before, log, table = COUNTER, ["old"], {"a": 0}
    compiled(function, fullgraph=True)(X, log, table)
    assert before + 1 == COUNTER and list(table) == ["b", "a"] and log[:2] == ["first", "old"]
    assert log[2] is table["a"] is table["b"] is log[2][1] and log[2][0].tolist() == [1, 2, 3]


def test_an_error_in_a_graph_is_raised_where_eager_raises_it():
    def function(x, index, log):
        log.append("before")
        with torch.no_grad():
            y = x[index]
        log.append("after")
        return y

    fast, log = compiled(function, fullgraph=True), []
    with pytest.raises(IndexError):
        fast(X, torch.tensor([5]), log)
    assert log == ["before"] and torch.is_grad_enabled()


def test_a_handler_sees_an_error_after_a_write():
    def function(x, index):
        x.add_(1)
        try:
            return x[index]
        except IndexError:
            return -x

    x = torch.zeros(2)
    assert compiled(function)(x, torch.tensor([5])).tolist() == [-1, -1] and x.tolist() == [1, 1]


def test_a_handler_that_was_left_sees_no_error():
    def function(x, index):
        try:
            print(end="")
            count = 1
        except IndexError:
            return x
        return x.add_(count)[index]

    with pytest.raises(IndexError):
        compiled(function)(torch.zeros(2), torch.tensor([5]))


def test_settings_take_effect_where_they_are_changed():
    def function(x):
        torch.manual_seed(1)
        first = torch.rand(2)
        torch.manual_seed(2)
        torch.set_default_dtype(torch.float64)
        try:
            return first, torch.rand(2), x + torch.ones(1)
        finally:
            torch.set_default_dtype(torch.float32)

    fast = compiled(function)
    assert plain(fast(X)) == plain(fast(X)) == plain(function(X))


def test_a_thread_local_is_read():
    class Local(threading.local):
        amount = 1

    local = Local()
    local.amount = 5
    fast = compiled(lambda x: x + local.amount, fullgraph=True)
    with ThreadPoolExecutor(1) as pool:
        assert [fast(X)[0].item(), pool.submit(fast, X).result()[0].item()] == [5, 1]


def test_a_mode_that_is_left_on_stays_on():
    def function(x):
        torch.set_grad_enabled(False)
        return x * 2

    with torch.enable_grad():
        assert not compiled(function, fullgraph=True)(X.clone().requires_grad_()).requires_grad
        assert not torch.is_grad_enabled()


def test_a_function_that_takes_too_long_runs_eagerly(monkeypatch, caplog):
    monkeypatch.setattr(tracer, "MOST_OPERATIONS", 100)
    fast = compiled(lambda x: x + sum(n * n for n in range(1000)) % 7)
    assert fast(X)[0].item() == 332833500 % 7 and not fast.graphs and "eagerly" in caplog.text


def test_training_steps_match():
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step(torch.randn(5, 3))
        return plain(model.state_dict())

    assert train(compiled) == train(lambda step: step)


def test_an_autograd_function_keeps_its_backward():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    x = X.clone().requires_grad_()
    compiled(lambda x: Reversed.apply(x * 2).sum())(x).backward()
    assert x.grad.tolist() == [-2] * 3
    assert compiled(lambda x: Reversed.apply(x * 2), fullgraph=True)(X).tolist() == [0, 2, 4]


def test_transforms_and_subclasses_see_the_operators():
    class Tagged(torch.Tensor):
        pass

    fast = compiled(lambda x: x.sin().sum())
    assert plain(torch.func.grad(fast)(X)) == plain(X.cos())
    assert type(fast(X.as_subclass(Tagged))) is Tagged
    assert plain(compiled(lambda x: torch.vmap(torch.sum)(x) + 1)(X[None])) == plain(X[2:] * 2)


def test_control_flow_operators_guard_what_their_functions_read():
    options = {"shift": 1}

    def function(x):
        (y,) = torch.while_loop(lambda y: y.sum() > 1, lambda y: (y / 2,), (x.abs(),))
        return torch.cond(x.sum() > 0, lambda: y + options["shift"], lambda: -y)

    fast = compiled(function, fullgraph=True)
    assert [plain(fast(x)) for x in (X, -X)] == [plain(function(x)) for x in (X, -X)]
    assert len(fast.graphs) == 1
    options["shift"] = 5
    assert plain(fast(X)) == plain(function(X))


def test_only_the_taken_branch_has_side_effects():
    def function(x):
        log = []

        def branch(name):
            return lambda: log.append(name) or x + 1

        return torch.cond(x.sum() > 0, branch("true"), branch("false")), log

    assert compiled(function)(X)[1] == ["true"]


def test_attention_records_and_kernel_choices():
    def function(given):
        built = SDPAParams(given.query + 1, given.key, given.value, None, 0.0, not given.is_causal)
        with sdpa_kernel(SDPBackend.MATH):
            operands = built.query, built.key, built.value
            y = nn.functional.scaled_dot_product_attention(*operands, is_causal=built.is_causal)
        return y, built

    fast, q = compiled(function, fullgraph=True), torch.randn(1, 2, 3, 4)
    for causal in (True, False):
        params = SDPAParams(q, q * 2, q * 3, None, 0.0, causal)
        y, built = fast(params)
        assert plain(y) == plain(function(params)[0])
        assert built.key is params.key and built.is_causal is not causal


def test_nodes_are_described():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval()
    fast = compiled(lambda x: model(x).exp())
    fast(X[None])
    nodes = list(fast.graphs[0].graph.nodes)
    assert [n.meta["static"] for n in nodes if n.op == "placeholder"] == [False] + [True] * 6
    assert all("val" in n.meta and "model(x).exp()" in n.meta["stack_trace"] for n in nodes)


def test_arguments_are_not_kept_alive():
    fast, x = compiled(lambda x: [x + 1, print(end="")]), torch.ones(3)
    reference = weakref.ref(x)
    fast(x)
    del x
    gc.collect()
    assert reference() is None


def test_threads_share_one_function():
    fast = compiled(lambda x: (x * 2).sum() if x[0] > 0 else x.sum())
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: fast(torch.full((3,), n - 8.0)).item(), range(16))
    assert list(sums) == [(n - 8) * (6 if n > 8 else 3) for n in range(16)]
