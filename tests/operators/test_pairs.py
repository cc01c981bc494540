"""Distances between many points, which take compiled loops."""

from math import inf, nan

import numpy as np
import pytest

import opweave as torch

ORDERS = [0, 0.5, 1, 2, 3, inf]


def points(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))


def by_differences(x, y, p):
    return torch.linalg.vector_norm(x.double().unsqueeze(-2) - y.double().unsqueeze(-3), p, -1)


def assert_same_with_gradients(found, expected, inputs):
    np.testing.assert_allclose(found.detach(), expected.detach(), 2e-5)
    grad = points(*found.shape, seed=9).to(found.dtype)
    gradients = (torch.autograd.grad(each, inputs, grad.to(each)) for each in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("p", ORDERS)
def test_broadcast_batches_match_their_differences(p):
    x, y = points(2, 1, 19, 37).requires_grad_(), points(3, 11, 37, seed=1).requires_grad_()
    assert_same_with_gradients(torch.cdist(x, y, p), by_differences(x, y, p), (x, y))


@pytest.mark.parametrize("p", [1, 2])
def test_pairs_within_one_set_come_in_order(p):
    x = points(40, 21).requires_grad_()
    expected = by_differences(x, x, p)[*torch.triu_indices(40, 40, 1)]
    assert_same_with_gradients(torch.pdist(x, p), expected, (x,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gap", [0, 1e-5, 1e-2, 1])
def test_near_duplicates_keep_their_digits(dtype, gap):
    x = (points(30, 50) * 3 + 5).to(dtype).requires_grad_()
    y = x.detach() + points(30, 50, seed=1) * gap
    assert_same_with_gradients(torch.cdist(x, y), by_differences(x, y, 2), (x,))


def test_the_decomposition_that_exporters_use_keeps_them_too():
    x = points(30, 50) * 3
    y = x + points(30, 50, seed=1) * 1e-3
    y[0, 0] = inf
    found = torch.ops.aten._cdist_forward.default.declaration.decomposed(x, y, 2.0, None)
    np.testing.assert_allclose(found, by_differences(x, y, 2), 1e-5)


@pytest.mark.parametrize("p", [1, 2, inf])
def test_values_that_are_not_finite_reach_only_their_own_pairs(p):
    x = points(30, 50)
    x[0, 0], x[1, 49], x[2] = inf, nan, 1e19 + 1e13 * x[2]
    x[3] = x[2] + 1e13
    found, expected = torch.cdist(x, x, p), by_differences(x, x, p)
    np.testing.assert_allclose(found[:2], expected[:2])
    np.testing.assert_allclose(found[2:4, 2:4], expected[2:4, 2:4], 1e-5)


def test_second_derivatives_of_many_points():
    x, y = points(30, 20).double().requires_grad_(), points(30, 20, seed=1).double()

    def curvature(distances):
        (slope,) = torch.autograd.grad(distances.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    np.testing.assert_allclose(curvature(torch.cdist(x, y)), curvature(by_differences(x, y, 2)))
