import pytest

import opweave as torch


def test_parts_are_views_that_can_be_assigned():
    z = torch.tensor([1 + 2j, 3 + 4j])
    z.real = torch.tensor([5.0, 6.0])
    z.imag = 7
    z.imag.mul_(2)
    assert z.numpy().tolist() == [5 + 14j, 6 + 14j]


def test_only_conj_physical_copies():
    z = torch.tensor([1 + 2j])
    view, copy = z.conj(), z.conj_physical()
    z.mul_(2)
    assert (view.tolist(), copy.numpy().tolist()) == ([2 - 4j], [1 - 2j])


def test_view_as_complex_shares_memory_and_passes_gradients():
    pairs = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    z = torch.view_as_complex(pairs)
    assert z.data_ptr() == pairs.data_ptr()
    (z * z).imag.sum().backward()
    assert pairs.grad.numpy().tolist() == [[4, 2], [8, 6]]


def test_a_write_to_a_part_reaches_the_gradient():
    leaf = torch.tensor([1 + 2j, 3 + 4j], requires_grad=True)
    z = leaf.clone()
    z.imag.mul_(3)
    torch.view_as_real(z).sum().backward()
    assert leaf.grad.numpy().tolist() == [1 + 3j, 1 + 3j]


@pytest.mark.parametrize(
    "pairs",
    [
        lambda: torch.ones(2, 3),
        lambda: torch.ones(2, 2).transpose(0, 1),
        lambda: torch.ones(5).as_strided((2, 2), (2, 1), 1),
        lambda: torch.ones(5).as_strided((2, 2), (3, 1)),
        lambda: torch.ones(2, dtype=torch.int32),
    ],
)
def test_view_as_complex_refuses_what_is_not_pairs(pairs):
    with pytest.raises(RuntimeError):
        torch.view_as_complex(pairs())
