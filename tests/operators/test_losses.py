"""Losses at the edges of their domains."""

import warnings
from math import inf

import numpy as np
import pytest

import opweave as torch
from opweave.nn import functional as F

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


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.normalize(x),
        lambda x: F.normalize(x * 200, out=torch.empty_like(x)),
        lambda x: F.local_response_norm(x.unsqueeze(2), 2),
        lambda x: F.poisson_nll_loss(x, x.sign(), log_input=False, reduction="none"),
        lambda x: F.gaussian_nll_loss(x / 1e3, x * 0, x * 0, eps=1e-8, reduction="none")[0],
        lambda x: F.cosine_similarity(x, x),
        lambda x: F.lp_pool1d(x, 2, 2),
    ],
)
def test_float16_loses_neither_an_eps_nor_a_large_square(call):
    x = torch.tensor([[0.0, 0.0], [300.0, 300.0]])
    found = call(x.half())
    assert found.dtype is torch.float16
    np.testing.assert_allclose(found.float(), call(x), 2e-3, equal_nan=False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_multilabel_targets_may_be_integers(dtype):
    scores, labels = torch.tensor([[1.0, -1.0]]).double(), torch.tensor([[1, 0]], dtype=dtype)
    loss = F.multilabel_soft_margin_loss(scores, labels)
    assert (loss.dtype, loss.item()) == (torch.float64, pytest.approx(np.log1p(np.exp(-1))))


def test_multilabel_margins_count_ties_repeats_and_infinities_as_their_pairs_do():
    scores = torch.tensor([[2, 1, 1.5, -inf, 1e8], [inf, 0, 0, 1, 1], [1e8, 1e8, 0, 0, 0]])
    labels = torch.tensor([[0, 4, 0, -1, 1], [0, 3, -1, 0, 0], [0, -1, 0, 0, 0]])
    losses = F.multilabel_margin_loss(scores.requires_grad_(), labels, reduction="none")
    assert (losses * 5).tolist() == [1, 1, 1]
    grad = torch.autograd.grad(losses.sum() * 5, scores)[0]
    assert grad.tolist() == [[-2, 0, 2, 0, 0], [0, 0, 0, -1, 1], [-1, 1, 0, 0, 0]]


def test_only_the_mean_of_a_divergence_over_elements_warns():
    x = torch.ones(2, 3)
    with pytest.warns(UserWarning, match="batchmean") as heard:
        F.kl_div(x, x)
    assert heard[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert F.kl_div(x, x, reduction="batchmean").item() == -3


def test_a_gumbel_draw_that_rounds_to_zero_gives_no_nan(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "exponential_", torch.Tensor.zero_, raising=False)
    assert F.gumbel_softmax(torch.zeros(2, dtype=torch.float16)).tolist() == [0.5, 0.5]
