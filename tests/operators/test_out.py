"""The dtypes that `out=` tensors may have."""

import pytest

import opweave as torch


def test_sums_and_products_compute_in_the_dtype_of_out():
    halves, wide = torch.full((2,), 60000, dtype=torch.float16), torch.empty(0)
    assert torch.sum(halves, 0, out=wide).item() == 120000
    assert torch.cumsum(halves, 0, out=torch.empty(2)).tolist() == [60000, 120000]
    assert torch.prod(halves, 0, out=torch.empty(())).item() == 3.6e9
    assert torch.sum(torch.tensor([1.5, 1.5]), 0, out=torch.tensor(0)).item() == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: torch.matmul(x, x, out=out),
        lambda x, out: torch.addmm(x, x, x, out=out),
        lambda x, out: torch.gather(x, 0, x.long(), out=out),
        lambda x, out: torch.softmax(x, 0, out=out),
    ],
)
def test_operators_that_convert_nothing_refuse_another_dtype(call):
    with pytest.raises(RuntimeError, match="expected an output of torch\\.float32"):
        call(torch.ones(2, 2), torch.empty(0, dtype=torch.float64))
