from math import inf, nan

import numpy as np
import pytest

import opweave as torch


@pytest.mark.parametrize(
    "function",
    [
        torch.clone,
        torch.empty_like,
        torch.ones_like,
        torch.Tensor.double,
        torch.exp,
        lambda x: x + torch.ones(5),
        lambda x: x.flip(0),
    ],
)
def test_results_keep_the_order_of_dimensions_and_close_gaps(function):
    assert function(torch.ones(5, 2, 6).permute(1, 2, 0)[:, ::2]).stride() == (3, 1, 6)


def test_the_first_operand_with_an_order_decides():
    rows, columns = torch.ones(2, 3), torch.ones(3, 2).t()
    assert (rows + columns).stride() == (3, 1)
    assert (columns + rows).stride() == (torch.ones(3).expand(2, 3) + columns).stride() == (1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x, x[:, :2]], 1),
        lambda x: torch.constant_pad_nd(x, (1, 1)),
        lambda x: torch.ops.aten.pad(x, (1, 1, 1, 1), "replicate"),
        lambda x: torch.pixel_shuffle(x, 2),
        lambda x: torch.channel_shuffle(x, 2),
    ],
)
def test_channels_last_is_kept(function):
    images = torch.arange(96.0).view(2, 8, 2, 3)
    found = function(images.to(memory_format=torch.channels_last))
    assert found.stride(1) == 1
    assert found.tolist() == function(images).tolist()


def test_conversions_copy_only_when_they_must():
    x = torch.ones(2, 3)
    assert x.to(torch.float32) is x.to("cpu") is x.contiguous() is x.type_as(x) is x.cpu() is x
    assert x.to(copy=True).data_ptr() != x.data_ptr()
    assert x.to("meta", torch.int8).dtype is torch.int8
    assert torch.tensor([-1.7, 0.0, 2.9]).long().tolist() == [-1, 0, 2]
    with pytest.raises(NotImplementedError, match="meta"):
        x.to("meta").cpu()


def test_copy_broadcasts_converts_and_allows_overlap():
    assert torch.zeros(2, 2).copy_(torch.tensor([1, 2])).tolist() == [[1, 2], [1, 2]]
    x = torch.arange(4)
    x[1:].copy_(x[:3])
    assert x.tolist() == [0, 0, 1, 2]
    with pytest.raises(RuntimeError, match="broadcast"):
        x.copy_(torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="single memory"):
        x.expand(2, 4).copy_(x)


def test_empty_tensors_of_any_layout():
    assert torch.empty_strided((2, 3), (1, 4)).untyped_storage().nbytes() == 40
    assert torch.ones(1).long().new_empty_strided((2, 3), (0, 1)).stride() == (0, 1)
    assert torch.empty_permuted((2, 3, 4), (2, 0, 1)).stride() == (3, 1, 6)
    with pytest.raises(RuntimeError, match="negative"):
        torch.empty_strided((2,), (-1,))


@pytest.mark.parametrize("source", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_the_float_without_infinities_saturates(source):
    found = torch.tensor([480, -6e4, inf, -inf, nan, 1.5]).to(source).to(torch.float8_e4m3fn)
    np.testing.assert_array_equal(found.float(), [448, -448, 448, -448, nan, 1.5])
    assert found.fill_(-inf)[0].item() == -torch.full((), 1e3, dtype=found.dtype).item() == -448


@pytest.mark.parametrize("source", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("copies", [1, 5000])
def test_negative_floats_wrap_around_in_unsigned_integers(source, bits, copies):
    x = torch.tensor([-1, -3.5, -0.5, 7.5] * copies, dtype=source)
    assert x.to(getattr(torch, f"uint{bits}")).tolist() == [2**bits - 1, 2**bits - 3, 0, 7] * copies


def test_floats_reach_the_upper_half_of_unsigned_integers():
    assert torch.tensor([2.0**63, 2.0**63 + 2**50]).to(torch.uint64).tolist() == [
        2**63,
        2**63 + 2**50,
    ]
    assert torch.tensor(3e9).to(torch.uint32).item() == 3e9
