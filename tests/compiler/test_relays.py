"""Gradients between the outputs of a graph, and from only some of them."""

import itertools
import random

import pytest

import opweave as torch
from opweave.compiler.replaying import Replay
from tests.compiler.graphs import assert_same, compiled


def chain(x, weight):
    first = x * weight
    second = first.sin() + x
    return first, second, (second * first).sum(), weight.exp()


def residual(x, weight):
    stream = (x * weight).tanh()
    cached = stream * 3
    stream = stream + cached.cos()
    later = stream * weight
    return (stream * later).sum(), later, cached


def views(x, weight):
    row, product = x[0], x * weight
    column = product[:, 1]
    return row, product, column, row.exp().sum() * column.square().sum() + product.sum()


def nested_views(x, weight):
    product = x * weight
    turned, rows = product.t(), x[:, 1:]
    column, corner = turned[1:].unbind()[1], rows[0]
    middle = turned.sin() * corner.sum()
    return column[:1], column, turned, corner, rows, middle, middle.sum() * column.exp().sum()


def story(run, seed):
    """All that hooks, `retain_grad` and `grad` show of one call, with choices from a seed."""
    rng, seen = random.Random(seed), {}
    leaves = [torch.linspace(-1, n, 6).double().view(2, 3).requires_grad_() for n in (1, 2)]
    outputs = run(*leaves)

    def scaling(position):
        def hook(gradient):
            assert seen.setdefault(position, gradient) is gradient
            return gradient.square().clamp(max=2)

        return hook

    retained = [each for each in outputs if rng.random() < 0.3]
    for each in retained:
        each.retain_grad()
    for position, each in enumerate(outputs):
        if rng.random() < 0.3:
            each.register_hook(scaling(position))
    total = sum(each.sum() * 0.5 for each in rng.sample(outputs, rng.randint(1, len(outputs))))
    if rng.random() < 0.5:
        total.backward()
        return sorted(seen.items()), [each.grad for each in (*leaves, *retained)]
    wanted, again = rng.sample([*leaves, *outputs], 2), rng.random() < 0.5
    return torch.autograd.grad(total, wanted, allow_unused=True, create_graph=again)


@pytest.mark.parametrize("function", [chain, residual, views, nested_views])
def test_gradients_pass_through_outputs(function):
    run = compiled(function, *[torch.ones(2, 3).double().requires_grad_() for _ in range(2)])
    for seed in range(60):
        assert_same(story(run, seed), story(function, seed), 1e-12)
    assert not run.kernels[0].startswith("eager")


@pytest.mark.parametrize(
    "function", [chain, residual, views, nested_views, lambda x, w: ((x * w).tanh(),)]
)
def test_second_gradients_pass_through_outputs(function):
    def second(run, first):
        leaves = [torch.linspace(-1, n, 6).double().view(2, 3).requires_grad_() for n in (1, 2)]
        outputs = run(*leaves)
        total = sum(each.sum() for each in outputs)
        (slope,) = torch.autograd.grad(total, [*leaves, *outputs][first], create_graph=True)
        penalty = slope.square().sum() + total
        return torch.autograd.grad(penalty, [*leaves, *outputs], allow_unused=True)

    run = compiled(function, *[torch.ones(2, 3).double().requires_grad_() for _ in range(2)])
    for first in (0, 1, 2, -2, -1):
        assert_same(second(run, first), second(function, first), 1e-12)


def test_outputs_that_nobody_watches_need_no_second_run(monkeypatch):
    monkeypatch.delattr(Replay, "_repeated")
    x, weight = (torch.rand(2, 3, requires_grad=True) for _ in range(2))
    found, expected = (
        torch.autograd.grad(sum(each.sum() for each in run(x, weight)), (x, weight))
        for run in (compiled(chain, x, weight), chain)
    )
    assert_same(found, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.square(), x.sqrt(), x.log().floor()),
        lambda x: (x * 2, (1 / x).split(2)[0] * 2, (x / x).norm()),
        lambda x: (*torch.std_mean(x[:1].expand(3)), x.rsqrt().sum()),
        lambda x: ((y := x.exp()) + 1, (y - 1).log(), torch.cat([y, x.pow(-1)]).softmax(0)),
    ],
)
def test_unused_outputs_stay_out_of_the_backward_pass(function):
    x = torch.tensor([0.0, 1.0, 4.0], requires_grad=True)
    run = compiled(function, x)
    for used in (*itertools.combinations(range(3), 1), *itertools.combinations(range(3), 2)):
        found, expected = (
            torch.autograd.grad(sum(outputs[i].sum() for i in used), x)
            for outputs in (run(x), function(x))
        )
        assert_same(found, expected)
    assert not any(name.startswith("eager") for name in run.kernels)


def test_a_view_of_an_expanded_input_has_its_own_gradient():
    x = torch.ones(3, requires_grad=True).expand(2, 3)
    (found,) = torch.autograd.grad(compiled(lambda x: x[0], x)(x).sum(), x)
    assert found.tolist() == [[1, 1, 1], [0, 0, 0]]
