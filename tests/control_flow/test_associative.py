import itertools

import pytest

import opweave as torch
from opweave.control_flow.associative import associative_scan


@pytest.mark.parametrize("length", [1, 2, 5, 8])
@pytest.mark.parametrize("reverse", [False, True])
def test_products_of_matrices_keep_their_order(length, reverse):
    torch.manual_seed(0)
    matrices = torch.randn(2, length, 2, dtype=torch.float64, requires_grad=True)
    step = -1 if reverse else 1
    expected = list(itertools.accumulate(matrices.unbind(1)[::step], torch.mm))[::step]

    def scan(xs):
        return associative_scan(torch.mm, xs, 1, reverse, "generic")

    torch.testing.assert_close(scan(matrices), torch.stack(expected, 1))
    assert torch.autograd.gradcheck(scan, matrices)


def test_a_linear_recurrence_over_a_pair():
    def combine(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    _, states = associative_scan(combine, (torch.full((4,), 2), torch.ones(4).long()), -1)
    assert states.tolist() == [1, 3, 7, 15]
    with pytest.raises(ValueError, match=r"\[2, 3\]"):
        associative_scan(combine, (torch.ones(2), torch.ones(3)), 0)
