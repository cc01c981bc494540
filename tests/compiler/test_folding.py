from math import inf, nan

import pytest

import opweave as torch
from opweave import nn
from tests.compiler.graphs import Lambda, Model


def batch_norm(kind, channels):
    layer = kind(channels)
    for each in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        each.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize(("groups", "bias"), [(1, False), (2, True)])
def test_batch_norm_is_an_epilogue(groups, bias):
    norm = batch_norm(nn.BatchNorm2d, 16)
    model = Model(nn.Sequential(nn.Conv2d(4, 16, 3, groups=groups, bias=bias), norm))
    x = torch.randn(2, 4, 3, 3)
    (step,) = model.kernels(x)
    assert step.startswith(f"packed convolution{' + sub' * bias} + mul")
    norm.running_mean.add_(1)
    model.kernels(x)


@pytest.mark.parametrize("shift", [lambda y, bias: bias + y, lambda y, bias: y - bias])
def test_a_shift_becomes_the_bias(shift):
    model = Model(Lambda(lambda x, layer: shift(x @ layer.weight.T, layer.bias), nn.Linear(8, 16)))
    assert model.kernels(torch.randn(16, 8)) == ["packed matmul"]


@pytest.mark.parametrize("size", [1e-25, 1, 1e30])
def test_extreme_scales_act_as_in_eager(size):
    extremes = torch.tensor([0, -0.0, 1e-44, 1e-30, 1e30, 3e38, -inf, nan])
    norm, linear = batch_norm(nn.BatchNorm1d, 16), nn.Linear(8, 16, bias=False)
    norm.weight.data[:8], norm.running_var[8:], norm.eps = extremes, extremes, 1e-44
    linear.weight.data.mul_(1e10).abs_()
    x = torch.rand(16, 8) * size
    x[0, 0] = inf
    for finish in (
        lambda y, norm: norm(y),
        lambda y, norm: (y / norm.weight).clamp(-5, 5),
        lambda y, norm: y * norm.weight / norm.weight,
        lambda y, norm: y * 1e-30 * 1e-30 * 1e30,
    ):
        torch.compiler.reset()
        Model(Lambda(lambda x, f, norm, g=finish: g(f(x), norm), linear, norm)).kernels(x)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, bias: y + bias[:, None],
        lambda y, bias: torch.sub(y, bias, alpha=2),
        lambda y, bias: bias - y,
        lambda y, bias: y + bias.double(),
        lambda y, bias: (y, y + bias),
        lambda y, bias: y.t() + bias,
    ],
)
def test_what_only_looks_like_a_bias_is_left(finish):
    model = Model(Lambda(lambda x, layer: finish(x @ layer.weight.T, layer.bias), nn.Linear(8, 16)))
    assert model.kernels(torch.randn(16, 8)) != ["packed matmul"]
