import pytest

import opweave as torch


def test_views_share_memory_base_and_version():
    base = torch.zeros(2, 3)
    view, detached = base.t()[1], base.detach()
    view.add_(1)
    assert base.tolist() == [[0, 1, 0], [0, 1, 0]] and view._base is base
    assert (view.stride(), view.storage_offset()) == ((3,), 1)
    assert base._version == view._version == detached._version == 1
    base.data.add_(1)
    assert base._version == 1


def test_internal_fields_stay_out_of_the_dictionary():
    tensor = torch.ones(1, requires_grad=True)
    tensor.note = "mine"
    assert vars(tensor) == {"note": "mine"} and tensor in {tensor}


def test_a_window_outside_the_storage_is_refused():
    for size, stride, offset in [((7,), (1,), 0), ((2,), (1,), 5), ((2,), (1 << 62,), 0)]:
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.zeros(6).as_strided(size, stride, offset)


def test_a_write_to_repeated_memory_is_refused():
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.zeros(1).expand(3).add_(torch.ones(3))


@pytest.mark.parametrize("size", [4, 4000])
def test_overlapping_operands_are_read_before_the_write(size):
    x = torch.arange(float(size))
    x[1:].add_(x[:-1])
    assert x.tolist() == [0, *range(1, 2 * size - 1, 2)]


def test_meta_tensors_have_no_data_to_give():
    meta = torch.ones(2, device="meta")
    for use in (
        meta.cpu,
        meta.sum().item,
        lambda: torch.ones(2).copy_(meta),
        lambda: meta + torch.ones(2),
    ):
        with pytest.raises(RuntimeError):
            use()


def test_only_floating_leaves_can_be_told_to_require_grad():
    with pytest.raises(RuntimeError, match="floating point"):
        torch.ones(1, dtype=torch.int64).requires_grad_()
    with pytest.raises(RuntimeError, match="leaf"):
        (torch.ones(1, requires_grad=True) * 2).requires_grad_(False)
