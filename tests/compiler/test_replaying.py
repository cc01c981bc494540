import weakref

import pytest

import opweave as torch
from opweave import nn
from opweave.nn import functional as F
from tests.compiler.graphs import assert_same, compiled


def penalty_gradients(run, model, x):
    torch.manual_seed(1)
    (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
    found = torch.autograd.grad(slope.square().sum(), list(model.parameters()), allow_unused=True)
    return slope, found, torch.rand(2), [each.clone() for each in model.buffers()]


def test_a_gradient_penalty_with_dropout_and_batch_norm():
    def results(wrap):
        torch.manual_seed(0)
        layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.3), nn.Linear(7, 1)
        model = nn.Sequential(*layers)
        return penalty_gradients(wrap(model), model, torch.randn(6, 5, requires_grad=True))

    assert_same(results(lambda model: torch.compile(model, fullgraph=True)), results(lambda m: m))


def test_inputs_that_come_from_each_other_and_outputs_that_share_memory():
    def function(x, y):
        z = (x * y).sin() * x.detach()
        return z[:1], z[1:], x

    def second(run):
        x = torch.linspace(0.1, 1, 4, dtype=torch.float64, requires_grad=True)
        total = sum(each.square().sum() for each in run(x, x.exp()))
        (first,) = torch.autograd.grad(total, x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    assert_same(second(torch.compile(function, fullgraph=True)), second(function), 1e-12)


def test_the_call_is_repeated_under_its_own_autocast():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(4, 8)

    def slope(run):
        with torch.autocast("cpu"):
            y = run(x, weight)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)

    assert_same(slope(torch.compile(lambda x, w: F.linear(x, w))), slope(F.linear), 0)


def test_what_cannot_be_repeated_is_refused():
    x, other = torch.ones(2, requires_grad=True), torch.ones(2)
    y = compiled(lambda x, other: x * other.add_(1).exp(), x, other)(x, other)
    with pytest.raises(RuntimeError, match="overwrites an input"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    y = compiled(lambda x, other: x * other.exp(), x, other)(x, other)
    other.zero_()
    with pytest.raises(RuntimeError, match="has since been modified"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    generator = torch.Generator()
    y = compiled(lambda x: x * torch.rand(2, generator=generator), x)(x)
    with pytest.raises(RuntimeError, match="generator of its own"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_the_inputs_are_let_go_after_the_backward_pass():
    x, other = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = compiled(lambda x, other: (x + other).sum(), x, torch.ones(2))(x, other)
    seen = weakref.ref(other)
    del other
    loss.backward()
    assert seen() is None
