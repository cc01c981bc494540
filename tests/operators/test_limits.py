"""Arguments that cost nothing to write and would take hours to serve."""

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
