"""Losses at the edges of their domains."""

import pytest

import opweave as torch

aten = torch.ops.aten


def test_certain_predictions_have_finite_losses_and_gradients():
    chances = torch.tensor([0.0, 1.0, 0.0, 1.0], requires_grad=True)
    losses = aten.binary_cross_entropy(chances, torch.tensor([0.0, 1.0, 1.0, 0.0]), None, 0)
    losses.sum().backward()
    assert losses.tolist() == [0, 0, 100, 100]
    assert chances.grad.tolist() == pytest.approx([0, 0, -1e12, 1e12])


def test_extreme_logits_do_not_overflow():
    logits = torch.tensor([1e4, -1e4], requires_grad=True)
    losses = aten.binary_cross_entropy_with_logits(logits, torch.zeros(2), None, None, 0)
    losses.sum().backward()
    assert (losses.tolist(), logits.grad.tolist()) == ([1e4, 0], [1, 0])
    assert aten.soft_margin_loss(logits, torch.ones(2), 0).tolist() == [0, 1e4]


def test_half_precision_errors_are_squared_in_single_precision():
    errors = torch.tensor([400] + [0] * 9, dtype=torch.float16)
    assert aten.mse_loss(errors, torch.zeros_like(errors)).item() == 16000


def test_a_zero_vector_is_like_no_other():
    assert torch.cosine_similarity(torch.zeros(1, 3), torch.ones(1, 3)).tolist() == [0]


def test_distances_of_many_pairs_come_in_order():
    points = torch.arange(300.0).unsqueeze(1).expand(300, 64)
    first, second = torch.triu_indices(300, 300, 1)
    assert torch.equal(torch.pdist(points), 8.0 * (second - first))
