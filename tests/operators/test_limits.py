"""Arguments that cost nothing to write and would take hours to serve, and many dimensions."""

import pytest

import opweave as torch

LONG = torch.empty(2**40, 0)


@pytest.mark.parametrize(
    "call",
    [
        LONG.unbind,
        lambda: LONG.split(1),
        lambda: LONG.chunk(2**40, 1),
        lambda: LONG.tensor_split(2**40),
        lambda: torch.histogramdd(LONG.T, 2),
        lambda: torch.special.hermite_polynomial_h(torch.ones(1), 2**40),
    ],
)
def test_they_are_refused_at_once(call):
    with pytest.raises(RuntimeError, match="at most"):
        call()


def test_a_long_batch_of_empty_products_takes_no_time():
    batch = torch.empty(2**40, 0, 0, dtype=torch.int64)
    assert (batch @ batch).shape == batch.shape


def positions(x):
    return torch.zeros_like(x, dtype=torch.int64)


@pytest.mark.parametrize("rank", [33, 64])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sort(-1, descending=True).values,
        lambda x: x.topk(2).indices,
        lambda x: x.median(-1).values,
        lambda x: x.mode().values,
        lambda x: torch.searchsorted(x.sort().values, x),
        lambda x: torch.isin(x, x[..., :2]),
        lambda x: x.scatter_add(-1, positions(x), x),
        lambda x: x.scatter_reduce(-1, positions(x), x, "amax"),
        lambda x: x.index_add(-1, torch.tensor([0, 0, 1]), x),
        lambda x: x.index_put([x > 2], x.new_ones(()), accumulate=True),
        lambda x: x.masked_select(x > 2),
        lambda x: x @ x.new_ones(1, 3, 2),
        lambda x: torch.kron(x, x),
        lambda x: torch.complex(x, x),
        lambda x: torch.binomial(x, torch.ones_like(x)),
        lambda x: torch.poisson(x * 0),
    ],
)
def test_leading_dimensions_change_nothing(call, rank):
    x = torch.tensor([[3.0, 1], [5, 1], [2, 4]]).T
    assert call(x.view(*[1] * (rank - 2), 2, 3)).flatten().equal(call(x).flatten())
