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
