"""Python numbers that change between calls become symbols, and must still act as in eager mode."""

from math import inf, nan

import pytest

import opweave as torch
from opweave.nn import functional as F
from tests.compiler.graphs import assert_same

FLOATS = 2.0, 3.0, 4.0, 0.0, -0.0, -1.5, 7e4, -1e9, 1e39, 1e-46, inf, -inf, nan, 5.0
INTEGERS = 2, 3, 4, 0, 1, -1, -2, 200, -300, 70000, 2**31, 2**53 + 1, -(2**63), 2**63, 5
USES = {
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "unused": lambda x, n: (x.masked_fill(x > 0, n), x + 1)[1],
    "where": lambda x, n: torch.where(x > 0, x, n),
    "full_like": lambda x, n: torch.full_like(x, n) + x,
    "fill_": lambda x, n: x.clone().fill_(n),
    "setitem": lambda x, n: (y := x.clone(), y.__setitem__(slice(1), n))[0],
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "clamp": lambda x, n: x.clamp(max=n),
    "hardtanh": lambda x, n: F.hardtanh(x, -3, n),
    "softshrink": lambda x, n: F.softshrink(x, n),
    "pow": lambda x, n: x**n,
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "sub": lambda x, n: x - n,
    "mul": lambda x, n: x * n,
    "div": lambda x, n: x / n,
    "floor_divide": lambda x, n: x // n,
    "compare": lambda x, n: (x < n) ^ (x == n),
    "threshold": lambda x, n: F.threshold(x, 0, n),
    "index_fill": lambda x, n: x.index_fill(0, torch.arange(2), n),
    "scatter": lambda x, n: x.scatter(0, torch.arange(2), n),
    "tensor": lambda x, n: x + torch.tensor(n, dtype=x.dtype),
}


def outcome(function, *args):
    try:
        return function(*args)
    except (RuntimeError, ValueError, OverflowError, TypeError) as error:
        return type(error)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int8, torch.int64])
def test_numbers_that_vary(use, dtype):
    x = torch.tensor([-2, 0, 1, 3], dtype=dtype)
    for numbers in (FLOATS, INTEGERS):
        torch.compiler.reset()
        run = torch.compile(USES[use])
        for number in numbers:
            found, expected = outcome(run, x, number), outcome(USES[use], x, number)
            if isinstance(found, type) or isinstance(expected, type):
                assert found is expected, number
            else:
                assert_same({number: found}, {number: expected}, 1e-6)


def test_numbers_that_pass_a_check_share_a_program(monkeypatch):
    run, x = torch.compile(USES["masked_fill"]), torch.ones(2).half()
    for number in (2.0, 3.0, 4.0):
        run(x, number)
    monkeypatch.delattr("opweave.compiler.backend.read_graph")
    assert [run(x, number)[0].item() for number in (5.0, -1024.0)] == [5, -1024]
