from math import nan

import pytest

import opweave as torch
from opweave.nn import functional as F
from tests.compiler.graphs import compiled

INDICES = torch.tensor([1, 2]), torch.tensor([1, 7])
MATRICES = torch.eye(2), torch.full((2, 2), nan)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(
    ("check", "inputs"),
    [
        (lambda x, i: x[i], INDICES),
        (lambda x, i: x.gather(0, i).sin().sum(), INDICES),
        (lambda x, i: torch.zeros_like(F.embedding(i, x[:, None])), INDICES),
        (lambda x, i: F.cross_entropy(x.expand(2, 3), i), INDICES),
        (lambda x, i: F.one_hot(i, 3), INDICES),
        (lambda x, i: x.clone().index_fill_(0, i, 1), INDICES),
        (lambda x, i: i // (i - 7), INDICES),
        (lambda x, i: i % (i - 7), INDICES),
        (lambda x, m: torch.linalg.cholesky(m), MATRICES),
        (lambda x, m: torch.linalg.svdvals(m), MATRICES),
        (lambda x, m: F.binary_cross_entropy(m, m), MATRICES),
    ],
)
def test_an_unused_operator_still_raises(check, inputs, learns):
    def function(x, other):
        check(x, other)
        return x.exp()

    x, (good, bad) = torch.zeros(3, requires_grad=learns), inputs
    run = compiled(function, x, good)
    assert run(x, good).tolist() == [1, 1, 1]
    assert not learns or torch.autograd.grad(run(x, good).sum(), x)[0].tolist() == [1, 1, 1]
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(x, bad)
    with pytest.raises(expected.type):
        run(x, bad)
