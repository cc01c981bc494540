"""The dtypes and the memory that `out=` tensors may have."""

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
        lambda x, out: torch.take(x, x.long(), out=out),
        lambda x, out: torch.index_add(x, 0, x[0].long(), x, out=out),
    ],
)
def test_operators_that_convert_nothing_refuse_another_dtype(call):
    with pytest.raises(RuntimeError, match="expected an output of torch\\.float32"):
        call(torch.ones(2, 2), torch.empty(0, dtype=torch.float64))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: torch.multinomial(x, 2, out=out),
        lambda x, out: torch.nonzero(x, out=out),
        lambda x, out: torch.bucketize(x, x, out=out),
        *[
            lambda x, out, name=name: getattr(torch, name)(x, 0, out=(torch.empty(0), out))
            for name in ("sort", "mode", "median", "cummax")
        ],
    ],
)
def test_indices_do_not_go_into_floats(call):
    with pytest.raises(RuntimeError, match="expected an output of torch\\.int64"):
        call(torch.ones(3), torch.empty(0))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, at: torch.gather(x, 0, at, out=x),
        lambda x, at: torch.index_select(x, 0, at, out=x),
        lambda x, at: torch.take(x, at, out=x),
        lambda x, at: torch.masked_select(x, at >= 0, out=x),
        lambda x, at: torch.cat([x[:1], x[1:]], out=x),
        lambda x, at: torch.stack([x[0], x[1], x[2]], out=x),
        lambda x, at: torch.kthvalue(x, 1, out=(x[2], at[0])),
        lambda x, at: torch.scatter_add(x.clone(), 0, at, x, out=x),
        lambda x, at: torch.aminmax(x.clone(), out=(x[0], x[0])),
    ],
)
def test_operators_that_move_elements_refuse_to_overwrite_them(call):
    x = torch.arange(3.0)
    with pytest.raises(RuntimeError, match="single memory location"):
        call(x, torch.tensor([2, 1, 0]))
    assert x.tolist() == [0, 1, 2]


def test_an_out_between_the_elements_of_an_input_is_no_overlap():
    x = torch.arange(4.0)
    torch.gather(x[::2], 0, torch.tensor([1, 0]), out=x[1::2])
    assert x.tolist() == [0, 2, 2, 0]
