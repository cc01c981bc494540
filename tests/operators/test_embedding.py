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
