"""Attention that is written out gives the same compiled, whatever its numbers."""

import itertools
from math import inf, nan

import pytest

import opweave as torch
from tests.compiler.graphs import assert_same, compiled

MASKINGS = {
    "none": lambda scores, hidden: scores,
    "fill": lambda scores, hidden: scores.masked_fill(hidden, -inf),
    "add": lambda scores, hidden: scores + torch.where(hidden, -inf, 0.0).to(scores.dtype),
    "lowest": lambda scores, hidden: (
        scores + hidden.to(scores.dtype) * torch.finfo(scores.dtype).min
    ),
    "infinite": lambda scores, hidden: scores + torch.where(hidden, inf, 0.0).to(scores.dtype),
    "finite fill": lambda scores, hidden: scores.masked_fill(hidden, -1e9),
    "where": lambda scores, hidden: torch.where(hidden, -inf, scores),
}
PLACES = (0, 1, -1, 0), (1, 0, 0, 3), (0, 0, slice(None), 2), (1, 1, slice(40, None))


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(
    ("queries", "dtype"), [(2, torch.float32), (21, torch.float32), (9, torch.float64)]
)
def test_extreme_values(masking, queries, dtype):
    def attend(query, key, value, hidden):
        return MASKINGS[masking](query @ key.mT / 4, hidden).softmax(-1) @ value

    torch.manual_seed(0)
    hidden = (torch.arange(150) >= 40).repeat(queries, 1)
    hidden[1] = True
    # Positive numbers overflow in the same way in any order of summation.
    operands = [torch.rand(2, 2, n, 12, dtype=dtype) + 0.5 for n in (queries, 150, 150)]
    run, huge = compiled(attend, *operands, hidden), torch.finfo(dtype).max * 0.9
    for operand, place, number in itertools.product(range(3), PLACES, (0, nan, inf, -inf, huge)):
        args = [*(each.clone() for each in operands), hidden]
        args[operand][place] = number
        assert_same({(operand, number): run(*args)}, {(operand, number): attend(*args)})
    assert ("attention" in run.kernels) == (masking not in ("finite fill", "where"))
