import itertools

import numpy as np
import pytest

import opweave as torch
from opweave import func

X = torch.tensor([[0.3, -0.7, 1.1], [0.5, 0.2, -0.4]], dtype=torch.float64)


def mutating(x):
    y = x.clone()
    y[0].mul_(3)
    y[1:].sin_()
    return (y * y).sum()


def slopes(x):
    return np.concatenate([18 * x[..., :1], np.sin(2 * x[..., 1:])], -1)


def close(found, expected):
    np.testing.assert_allclose(found.detach().numpy(), expected, atol=1e-12)


@pytest.mark.parametrize("derivative", [func.grad, func.jacrev, func.jacfwd])
@pytest.mark.parametrize("order", list(itertools.permutations("dvf")), ids="".join)
def test_every_order_gives_the_same_gradients(derivative, order):
    function = mutating
    for step in order:
        if step == "d" and "v" in order[: order.index("d")]:
            function = derivative(lambda x, inner=function: inner(x).sum())
        else:
            function = {"d": derivative, "v": func.vmap, "f": func.functionalize}[step](function)
    close(function(X), slopes(X.numpy()))


def test_hessian_and_its_batch():
    expected = [np.diag([18, *(2 * np.cos(2 * row[1:]))]) for row in X.numpy()]
    close(func.vmap(func.hessian(mutating))(X), expected)
    close(func.jacfwd(func.jacfwd(mutating))(X[0]), expected[0])


def test_nested_derivatives_do_not_confuse_their_variables():
    one = torch.tensor(1.0)
    assert func.grad(lambda x: x * func.grad(lambda y: x + y)(x))(one).item() == 1


def test_autograd_sees_through_transforms():
    x = X[0].clone().requires_grad_()
    func.grad(lambda v: (v**3).sum())(x).sum().backward()
    close(x.grad, 6 * X[0].numpy())
    with torch.no_grad():
        assert not func.grad(mutating)(x).requires_grad
    with torch.inference_mode():
        close(func.grad(mutating)(X[0]), slopes(X[0].numpy()))


def test_trees_argnums_and_aux():
    def function(scale, pair):
        return {"y": scale * pair[0] + pair[1].sum()}, scale + 1

    (by_scale, by_pair), aux = (lambda j, aux: (j["y"], aux))(
        *func.jacrev(function, (0, 1), has_aux=True)(X[0, 0], [X[0], X])
    )
    close(by_scale, X[0].numpy())
    close(by_pair[1], np.ones((3, 2, 3)))
    close(aux, 1.3)


def test_jvp_and_vjp():
    value, tangent = func.jvp(torch.sin, (X,), (2 * torch.ones_like(X),))
    close(value, np.sin(X.numpy()))
    close(tangent, 2 * np.cos(X.numpy()))
    close(func.vjp(torch.sin, X)[1](X)[0], X.numpy() * np.cos(X.numpy()))
    with pytest.raises(RuntimeError, match="shaped like"):
        func.vjp(torch.sin, X)[1](X[0])


def test_per_sample_gradients_of_a_module():
    layer = torch.nn.Linear(3, 1).double()
    weights, own = {name: each.detach() for name, each in layer.named_parameters()}, layer.weight

    def loss(weights, row):
        return func.functional_call(layer, weights, (row,)).sum()

    close(func.vmap(func.grad(loss), (None, 0))(weights, X)["weight"], X[:, None].numpy())
    assert layer.weight is own


def test_functionalize_updates_changed_arguments_at_the_end():
    def bump(x):
        x.t()[0] += 1
        return x.view(-1)

    x = torch.zeros(2, 2)
    assert func.functionalize(bump)(x).tolist() == [1, 0, 1, 0] == x.view(-1).tolist()
    assert func.functionalize(bump, remove="mutations_and_views")(x).tolist() == [2, 0, 2, 0]
