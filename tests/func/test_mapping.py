import pytest

import opweave as torch
from opweave.func import vmap

X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_dimensions_in_and_out(chunk_size):
    mapped = vmap(lambda x, y: {"z": x * y}, (1, None), 1, chunk_size=chunk_size)
    assert torch.equal(mapped(X, X[:, 0])["z"], X * X[:, :1])


def test_nesting_makes_an_outer_product():
    assert torch.equal(
        vmap(vmap(torch.mul, (None, 0)), (0, None))(X[0], X[1]), X[0, :, None] * X[1]
    )


def test_a_tensor_may_be_both_mapped_and_captured():
    assert torch.equal(vmap(lambda row: row + X)(X), X[:, None] + X)


def test_a_mapped_number_keeps_its_low_rank_in_promotion():
    assert vmap(lambda x: x * X[0])(X[0].double()).dtype is torch.float32


def test_new_tensors_of_a_mapped_one_can_be_written():
    def fill(row):
        result = row.new_zeros(4)
        result[1:] = row
        return result

    assert vmap(fill)(X).tolist() == [[0, 0, 1, 2], [0, 3, 4, 5]]


def test_randomness():
    def noisy(row):
        return torch.rand(2) + torch.rand_like(row[:2])

    same, different = (vmap(noisy, randomness=each)(X) for each in ("same", "different"))
    assert torch.equal(same[0], same[1]) and not torch.equal(different[0], different[1])
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(noisy)(X)


def test_an_empty_batch_keeps_its_shape():
    assert vmap(lambda row: row.cumsum(0).diag())(X[:0]).shape == (0, 3, 3)


@pytest.mark.parametrize(
    ("error", "function", "args"),
    [
        (ValueError, torch.add, (X, X[0])),
        (ValueError, torch.neg, (X[0, 0],)),
        (ValueError, lambda row: 1, (X,)),
        (IndexError, lambda row: row.sum(-2), (X,)),
        (RuntimeError, lambda row: row.sum().item(), (X,)),
        (RuntimeError, lambda row: torch.zeros(3).add_(row), (X,)),
    ],
)
def test_what_has_no_batched_meaning_is_refused(error, function, args):
    with pytest.raises(error):
        vmap(function)(*args)


def test_a_decomposition_in_an_operators_place_keeps_the_strides_of_its_rule():
    declaration = torch.ops.aten.tril.default.declaration
    x = torch.ones(2, 3).t()
    assert declaration.expanded(x, 0).stride() == x.tril().stride()
