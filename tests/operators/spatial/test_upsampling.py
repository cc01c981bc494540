from math import inf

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
    assert F.interpolate(x, scale_factor=1.2).flatten().tolist() == [0, 0, 1, 2]
    assert torch.equal(F.interpolate(x, scale_factor=1.2, recompute_scale_factor=True), x)
