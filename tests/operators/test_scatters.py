"""Scatters that reach few elements, name one twice, or sum narrow floats."""

import numpy as np
import pytest

import opweave as torch


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("stretched", [(), (0,), (1,), (0, 2)])
def test_elements_that_are_not_reached_change_nothing(reduce, include_self, dtype, stretched):
    torch.manual_seed(0)
    table, source = (torch.randint(1, 4, (2, n, 3)).to(dtype) for n in (90, 6))
    index = torch.randint(4, [1 if d in stretched else n for d, n in enumerate(source.shape)])
    args = (1, index.expand(source.shape), source, reduce)
    expected = torch.cat(
        [table[:, :4].scatter_reduce(*args, include_self=include_self), table[:, 4:]], 1
    )
    assert table.scatter_reduce_(*args, include_self=include_self).equal(expected)


@pytest.mark.parametrize("rows", [2, 30_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_long_sum_of_narrow_floats_does_not_stall(rows, dtype):
    table, ones = torch.zeros(rows, 2, dtype=dtype), torch.ones(3072, 2, dtype=dtype)
    assert table.index_add_(0, ones[:, 0].long(), ones)[:2].tolist() == [[0, 0], [3072, 3072]]
    at = ones[:, 0].long()
    assert table.T.index_put_([at, at * 0], ones[0, 0], True)[:, 0].tolist() == [0, 3072]


@pytest.mark.parametrize("dim", [0, 1])
def test_a_slice_that_is_filled_twice_counts_once(dim):
    def filled(value):
        return torch.zeros(3, 3).index_fill(dim, torch.tensor([2, 0, -1, 2]), value).sum()

    value = torch.tensor(1.0)
    assert torch.func.grad(filled)(value).item() == 6
    assert torch.func.jvp(filled, (value,), (value,))[1].item() == 6


@pytest.mark.parametrize("weighted", [False, True])
def test_long_counts_add_up_their_parts(weighted):
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(0, 200, 150_000, np.uint8), rng.random(150_000)
    found = torch.bincount(torch.tensor(labels), torch.tensor(weights) if weighted else None)
    np.testing.assert_allclose(found, np.bincount(labels, weights if weighted else None))
    np.testing.assert_array_equal(
        torch.histc(torch.tensor(weights), 4, 0, 0.5), np.histogram(weights, 4, (0, 0.5))[0]
    )


TWICE = torch.tensor([[2, 0, 2], [2, 2, 1]])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, v: x.scatter(1, TWICE, v),
        lambda x, v: x.scatter(0, TWICE.T[:, :1].expand(3, 2), v.T),
        lambda x, v: x.index_copy(1, TWICE[0, :2] * 0, v.T),
        lambda x, v: x.put(TWICE, v),
        lambda x, v: x.index_put([TWICE[1, :2]], v),
        lambda x, v: x.index_put([TWICE[0]], v[0, 0]),
        lambda x, v: x.index_put([TWICE.T, TWICE.T * 0], v.T),
        lambda x, v: x.index_put([TWICE[0] > 0, TWICE[:, :1]], v[:, :2]),
        lambda x, v: torch.ops.aten.index_put(x, [None, TWICE[:, 0]], v.T),
    ],
)
def test_a_value_that_is_replaced_gets_no_gradient(write):
    torch.manual_seed(0)
    inputs = [torch.randn(each, 3, dtype=torch.float64, requires_grad=True) for each in (3, 2)]
    assert torch.autograd.gradcheck(write, inputs, check_forward_ad=True)
