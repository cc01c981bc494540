"""The options that make an embedding's gradient differ from its derivative."""

import pytest

import opweave as torch


@pytest.mark.parametrize(
    ("padding_idx", "by_frequency", "expected"),
    [(-1, False, [2, 1, 3, 0]), (2, False, [2, 1, 0, 0]), (1, True, [1, 0, 1, 0])],
)
def test_padding_and_frequency_scale_the_gradient(padding_idx, by_frequency, expected):
    weight = torch.ones(4, 1, requires_grad=True)
    indices = torch.tensor([[0, 0, 1], [2, 2, 2]])
    torch.embedding(weight, indices, padding_idx, by_frequency).sum().backward()
    assert weight.grad.view(4).tolist() == expected


def test_the_first_of_equal_maxima_gets_a_bags_gradient():
    weight = torch.ones(2, 1, requires_grad=True)
    bags, *_ = torch.embedding_bag(weight, torch.tensor([1, 0]), torch.tensor([0]), mode=2)
    bags.sum().backward()
    assert weight.grad.tolist() == [[0], [1]]


def test_the_old_order_of_bag_arguments_still_works():
    with pytest.warns(UserWarning, match="deprecated"):
        bags = torch.nn.functional.embedding_bag(torch.eye(2), torch.tensor([[0, 1]]))
    assert bags.tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("rows", [5, 40])
def test_bags_and_their_gradients_match_gathered_rows(dtype, mode, rows):
    torch.manual_seed(0)
    weight = torch.randn(19, rows).round().to(dtype).T.requires_grad_()
    indices, offsets = torch.randint(5, (30,), dtype=torch.int32), torch.tensor([0, 0, 4, 5, 27])
    factors = torch.randn(30).to(dtype).requires_grad_() if mode == 0 else None
    args = (weight, indices, offsets, mode < 2, mode, False, factors, True, 3)
    inputs, grad = [weight, factors][: 2 - bool(mode)], torch.randn(4, 19).to(dtype)
    op = torch.ops.aten._embedding_bag.default
    found, expected = op(*args), op.declaration.decomposed(*args)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each[0], inputs, grad) for each in (found, expected)]
    slack = 10 * torch.finfo(dtype).eps
    torch.testing.assert_close(*gradients, atol=slack, rtol=slack)


@pytest.mark.parametrize("repeats", [1, 50])
def test_only_the_rows_that_are_named_are_shrunk(repeats):
    table = torch.full((4, 1), 5.0)
    torch.embedding_renorm_(table, torch.tensor([[3, 1]] * repeats), 2, 2)
    assert table.flatten().tolist() == pytest.approx([5, 2, 5, 2])
