import pytest

import opweave as torch
import opweave.nn.functional as F
from opweave.compiler.backend import compile_graph
from opweave.compiler.varying import Variation
from opweave.core.symbolic import Symbol
from tests.compiler.graphs import Model, assert_same


def compiled(function, **options):
    graphs = []

    def backend(gm, examples):
        graphs.append(compile_graph(gm, examples))
        return graphs[-1]

    return torch.compile(function, backend=backend, **{"dynamic": True, **options}), graphs


def programs(graphs):
    return [len(each._latest.forward.programs) for each in graphs]


def test_a_plan_serves_where_its_comparisons_come_out_the_same():
    symbol = Symbol("n")
    variation = Variation({symbol: 10})
    n = variation.of(symbol)
    size = (n * 4 + 63) // 64
    assert n > 8
    check = variation.finish()
    assert check.run((100,))[size.slot] == 7
    assert type(check.run((8,))) is not tuple


@pytest.mark.parametrize("escape", [int, float, range, lambda n: [0] * n, lambda n: n / 2])
def test_taking_the_value_ties_the_plan_to_it(escape):
    symbol = Symbol("n")
    variation = Variation({symbol: 10})
    assert escape(variation.of(symbol)) == escape(10)
    check = variation.finish()
    assert [type(check.run((n,))) is tuple for n in (10, 11)] == [True, False]


def test_decoding_needs_one_native_program():
    def step(x, keys, weight):
        position = torch.arange(keys.shape[2], keys.shape[2] + 1)
        query = F.linear(x, weight).view(2, 3, 1, 32) + position / 64
        keys = torch.cat([keys, query], 2)
        return F.scaled_dot_product_attention(query, keys, keys), keys

    run, graphs = compiled(step, dynamic=None)
    x, keys, weight = torch.randn(2, 40), torch.randn(2, 3, 2, 32), torch.randn(96, 40) / 8
    for _ in range(70):
        found = run(x, keys, weight)
        assert_same(found, step(x, keys, weight))
        keys = found[1]
    assert programs(graphs) == [1, 1]
    assert not [name for name in graphs[1].kernels if name.startswith(("python", "eager"))]


def test_any_sizes_in_any_order():
    def function(x, y, weight):
        scores = (x @ y.T).softmax(-1)
        mixed = F.layer_norm(scores @ y + x, x.shape[1:]).cumsum(0)
        padded = x.new_zeros(len(x) + len(y), x.shape[1])
        padded[len(y) :] = mixed
        return F.linear(padded, weight).relu().T, scores[1:], x[len(x) // 2 :], scores.sum(1)

    run, _ = compiled(function)
    weight = torch.randn(24, 40)
    for rows, others in [
        (5, 5),
        (3, 40),
        (40, 3),
        (9, 8),
        (1, 2),
        (2, 1),
        (64, 24),
        (0, 3),
        (7, 90),
    ]:
        args = torch.randn(rows, 40), torch.randn(others, 40), weight
        found, expected = run(*args), function(*args)
        assert_same(found, expected)
        assert found[0].stride() == expected[0].stride()


def test_numbers_that_change_need_no_new_plan():
    def function(x, count, rate):
        return x * (1 - rate) + count * 2, x.long() * count

    run, graphs = compiled(function)
    x = torch.randn(5) * 9
    for count in range(2, 40):
        assert_same(run(x, count, count / 7), function(x, count, count / 7))
    assert programs(graphs) == [1]
    assert_same(run(x, 2**55 + 1, 0.5), function(x, 2**55 + 1, 0.5))


def test_gradients_at_changing_sizes():
    def function(x, weight):
        return F.linear(x, weight).tanh().mean(0)

    run, graphs = compiled(function)
    weight = torch.randn(12, 20, requires_grad=True)
    inputs = [torch.randn(rows, 20, requires_grad=True) for rows in (30, 11, 17, 2)]
    results = [run(x, weight) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        found = torch.autograd.grad(result.sum(), (x, weight))
        assert_same(found, torch.autograd.grad(function(x, weight).sum(), (x, weight)))
    assert programs(graphs)[0] < len(inputs)


def test_prepared_weights_serve_every_size_and_so_does_their_fallback():
    layers = torch.nn.Conv1d(4, 16, 3), torch.nn.ReLU(), torch.nn.Conv1d(16, 16, 1, stride=2)
    model = torch.nn.Sequential(*layers).eval()
    run, graphs = compiled(lambda x: F.pad(model(x), (1, 0)).transpose(1, 2).softmax(-1))
    with torch.no_grad():
        for batch, length in [(3, 21), (2, 40), (5, 16), (4, 33), (2, 9), (3, 50)]:
            x = torch.randn(batch, 4, length)
            assert_same(run(x), F.pad(model(x), (1, 0)).transpose(1, 2).softmax(-1))
            model[0].weight.mul_(0.9)
    assert sum(programs(graphs)) < 6


def test_a_size_that_nests_in_every_layer_stays_in_one_graph():
    class Shrinking(torch.nn.Module):
        def forward(self, x):
            for _ in range(250):
                x = torch.nn.functional.pad(x[: x.shape[0] * 2 // 3], (0, 9)) + 1
            return x

    model = Model(Shrinking(), dynamic=True)
    for size in (50, 41):
        assert len(model.kernels(torch.ones(size))) >= 250
    assert len(model.graphs) == 1
