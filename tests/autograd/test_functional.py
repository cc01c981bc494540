import pytest

import opweave
from opweave.autograd import functional


def t(*values):
    return opweave.tensor(values, dtype=opweave.float64)


def pair(x, y):
    return x * y, x.sum() ** 2, opweave.ones(1)


def cubic(x, y):
    return (x**2 * y).sum()


def listed(tree):
    return [listed(each) for each in tree] if isinstance(tree, tuple) else tree.tolist()


@pytest.mark.parametrize("vectorize", [False, True])
def test_jacobian_and_hessian(vectorize):
    inputs = (t(1, 2), t(3, 4))
    with opweave.no_grad():
        assert listed(functional.jacobian(pair, inputs, vectorize=vectorize)) == [
            [[[3, 0], [0, 4]], [[1, 0], [0, 2]]],
            [[6, 6], [0, 0]],
            [[[0, 0]], [[0, 0]]],
        ]
    assert listed(functional.hessian(cubic, inputs, vectorize=vectorize)) == [
        [[[6, 0], [0, 8]], [[2, 0], [0, 4]]],
        [[[2, 0], [0, 4]], [[0, 0], [0, 0]]],
    ]


def test_products():
    inputs, v = (t(1, 2), t(3, 4)), (t(1, 0), t(0, 1))
    assert listed(functional.jvp(pair, inputs, v)[1]) == [[3, 2], 6, [0]]
    assert listed(functional.vjp(cubic, inputs)) == [19, [[6, 16], [1, 4]]]
    for product in (functional.hvp, functional.vhp):
        assert listed(product(cubic, inputs, v)[1]) == [[6, 4], [2, 0]]


@pytest.mark.parametrize("vectorize", [False, True])
def test_create_graph(vectorize):
    x = t(1, 2).requires_grad_()
    assert not functional.jacobian(opweave.square, x).requires_grad
    functional.jacobian(lambda x: x**3, x, True, vectorize=vectorize).sum().backward()
    assert x.grad.tolist() == [6, 12]


def test_refusals():
    with pytest.raises(RuntimeError, match="independent"):
        functional.jacobian(pair, (t(1), t(2)), strict=True)
    with pytest.raises(RuntimeError, match="single number"):
        functional.vjp(opweave.exp, t(1, 2))
    with pytest.raises(RuntimeError, match="one element"):
        functional.hessian(opweave.exp, t(1, 2))
    with pytest.raises(TypeError, match="list"):
        functional.jacobian(opweave.exp, [t(1)])


def test_batched_gradients():
    x, unused = t(1, 2).requires_grad_(), t(0).requires_grad_()
    options = {"is_grads_batched": True, "materialize_grads": True}
    found = opweave.autograd.grad(x**2, (x, unused), t([1, 0], [1, 1], [0, 3]), **options)
    assert listed(found) == [[[2, 0], [2, 4], [0, 12]], [[0], [0], [0]]]
