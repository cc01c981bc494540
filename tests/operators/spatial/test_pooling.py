from math import inf, nan

import opweave as torch
from opweave import nn
from opweave.nn import functional as F


def test_the_first_maximum_wins_unless_there_is_a_nan():
    x = torch.tensor([[2, 2, nan, 9, nan, nan, -inf, -inf]])
    assert F.max_pool1d(x, 2, return_indices=True)[1].tolist() == [[0, 2, 5, 6]]


def test_unpooling_puts_the_maxima_back():
    x = torch.arange(15.0).view(1, 1, 3, 5)
    pool = nn.MaxPool2d(2, return_indices=True)
    restored = nn.MaxUnpool2d(2)(*pool(x), output_size=x.shape)
    assert restored[0, 0].tolist() == [[0] * 5, [0, 6, 0, 8, 0], [0] * 5]
    assert (
        repr(pool) == "MaxPool2d(kernel_size=2, stride=2, padding=0, dilation=1, ceil_mode=False)"
    )


def test_integer_means_round_towards_zero():
    assert nn.AvgPool1d(2)(torch.tensor([[-1, -2, 1, 2]])).tolist() == [[-1, 1]]


def test_none_keeps_the_size_of_an_axis():
    assert nn.AdaptiveAvgPool2d((None, 2))(torch.ones(1, 3, 5)).shape == (1, 3, 2)


def test_lp_pool_has_no_gradient_in_windows_of_zeros():
    x = torch.tensor([[0.0, 0.0, 0.0, 4.0]], requires_grad=True)
    nn.LPPool1d(2, 2)(x).sum().backward()
    assert x.grad.tolist() == [[0, 0, 0, 1]]
