"""Inputs with their channels last give the same values and gradients, and keep that layout."""

import numpy as np
import pytest

import opweave as torch
from opweave.nn import functional as F

FUNCTIONS = {
    "batch_norm": lambda x: F.batch_norm(x, None, None, torch.arange(20.0), training=True),
    "frozen_batch_norm": lambda x: F.batch_norm(x, torch.arange(20.0), torch.ones(20)),
    "group_norm": lambda x: F.group_norm(x, 4, torch.arange(20.0), torch.ones(20)),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "bicubic": lambda x: F.interpolate(x, (20, 50), mode="bicubic"),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (7, 5)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("samples", [1, 3])
def test_channels_last_agrees_with_contiguous(name, samples):
    torch.manual_seed(0)
    values, found = torch.randn(samples, 20, 45, 41), []
    for layout in (torch.contiguous_format, torch.channels_last):
        x = values.clone(memory_format=layout).requires_grad_()
        y = FUNCTIONS[name](x)
        assert y.is_contiguous(memory_format=layout)
        found.append(
            (y.detach(), *torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape).sin()))
        )
    for first, second in zip(*found, strict=True):
        np.testing.assert_allclose(first.numpy(), second.numpy(), 1e-4, 1e-4)
