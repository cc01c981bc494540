import cProfile

import numpy as np
import pytest

import opweave as torch


@pytest.mark.parametrize("length", [3, 40_000])
@pytest.mark.parametrize("dim", [0, -1])
def test_cat_promotes_small_and_large_pieces(length, dim):
    values = np.arange(2 * length).reshape(2, length) % 100
    pieces = [torch.tensor(values), torch.empty(0), torch.tensor(values + 1).bfloat16()]
    found = torch.cat(pieces, dim)
    assert found.dtype is torch.float32
    np.testing.assert_array_equal(found.numpy(), np.concatenate([values, values + 1], dim))


def test_cat_gives_each_piece_a_gradient_of_its_own_dtype():
    half = torch.ones(2, dtype=torch.float16, requires_grad=True)
    (torch.cat([torch.arange(1), half, torch.ones(1)]) * torch.arange(4)).sum().backward()
    assert (half.grad.dtype, half.grad.tolist()) == (torch.float16, [1, 2])


@pytest.mark.parametrize("join", [torch.cat, torch.stack, torch.hstack, torch.vstack])
def test_work_is_linear_in_the_pieces(join):
    def calls(count):
        pieces, profile = [torch.ones(2)] * count, cProfile.Profile()
        profile.runcall(join, pieces)
        return sum(each.callcount for each in profile.getstats())

    calls(2)
    assert calls(400) < 5 * calls(100)
