import math

import pytest

import opweave as torch
from opweave.nn import Parameter, init


@pytest.mark.parametrize(
    ("fill", "std"),
    [
        (init.xavier_uniform_, math.sqrt(2 / 500)),
        (init.xavier_normal_, math.sqrt(2 / 500)),
        (init.kaiming_uniform_, math.sqrt(2 / 100)),
        (lambda weight: init.kaiming_normal_(weight, mode="fan_out"), math.sqrt(2 / 400)),
        (init.trunc_normal_, 0.8796),
    ],
)
def test_spreads(fill, std):
    torch.manual_seed(0)
    weight = Parameter(torch.empty(200, 50, 2))
    assert fill(weight) is weight
    assert weight.grad_fn is None
    assert weight.std().item() == pytest.approx(std, rel=0.03)


def test_patterns():
    assert init.eye_(torch.empty(2, 3)).tolist() == [[1, 0, 0], [0, 1, 0]]
    assert init.dirac_(torch.empty(2, 1, 3), groups=2).tolist() == [[[0, 1, 0]]] * 2
    assert (init.sparse_(torch.empty(10, 3), 0.25) == 0).sum(0).tolist() == [3, 3, 3]


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal(shape):
    matrix = init.orthogonal_(torch.empty(shape), gain=2)
    gram = matrix @ matrix.T if shape[0] == 3 else matrix.T @ matrix
    assert (gram - 4 * torch.eye(3)).abs().max() < 1e-5
