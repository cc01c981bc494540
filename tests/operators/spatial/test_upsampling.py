from math import inf

import pytest

import opweave as torch
from opweave import nn
from opweave.nn import functional as F


def test_bytes_are_rounded_and_kept_in_range():
    image = torch.tensor([[[[0, 0, 255, 255]]]], dtype=torch.uint8)
    found = F.interpolate(image, (1, 8), mode="bicubic")
    assert found.dtype is torch.uint8
    assert found.flatten().tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


def test_an_infinity_reaches_only_the_results_that_weigh_it():
    layer = nn.Upsample(3, mode="linear", align_corners=True)
    assert layer(torch.tensor([[[1.0, inf]]])).flatten().tolist() == [1, inf, inf]


def test_a_recomputed_factor_follows_the_rounded_size():
    x = torch.arange(4.0).view(1, 1, 4)
    assert F.interpolate(x, scale_factor=1.7).flatten().tolist() == [0, 0, 1, 1, 2, 2]
    found = F.interpolate(x, scale_factor=1.7, recompute_scale_factor=True)
    assert found.flatten().tolist() == [0, 0, 1, 2, 2, 3]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("times", [1, 2])
def test_nearest_keeps_or_doubles_every_pixel_whatever_factor_gives_that_size(rank, times):
    x = torch.arange(5.0**rank).view(1, 1, *[5] * rank).requires_grad_()
    found, expected = F.interpolate(x, scale_factor=times + 0.19), x
    for dim in range(2, x.ndim):
        expected = expected.repeat_interleave(times, dim)
    assert found.equal(expected)
    assert (torch.autograd.grad(found.sum(), x)[0] == times**rank).all()


def test_nearest_exact_always_follows_the_factor():
    x = torch.arange(5.0).view(1, 1, 5)
    found = F.interpolate(x, scale_factor=1.19, mode="nearest-exact")
    assert found.flatten().tolist() == [0, 1, 2, 2, 3]
