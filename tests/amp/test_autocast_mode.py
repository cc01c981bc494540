import pytest

import opweave as torch


def test_products_narrow_and_losses_widen():
    x, weight = torch.ones(2, 3), torch.ones(3, 3, requires_grad=True)
    with torch.autocast("cpu"):
        y = x @ weight
        loss = torch.ops.aten.cross_entropy_loss(y, torch.tensor([0, 1]))
        assert (x.double() @ weight.double()).dtype is torch.float64
        with torch.autocast("cpu", enabled=False):
            assert (x @ weight).dtype is torch.float32
    loss.backward()
    assert (y.dtype, loss.dtype, weight.grad.dtype) == (
        torch.bfloat16,
        torch.float32,
        torch.float32,
    )
    assert not torch.is_autocast_enabled("cpu")


def test_a_cached_weight_follows_writes_and_grad_mode():
    x, weight = torch.ones(1, 1), torch.ones(1, 1, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        with torch.no_grad():
            assert (x @ weight).item() == 1
            assert (x @ weight.add_(1)).item() == 2
        assert (x @ weight).requires_grad


def test_absent_devices_warn_and_change_nothing():
    with pytest.warns(UserWarning, match="cuda"), torch.autocast("cuda"):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype is torch.float32


def test_the_setters_act_like_a_region():
    square = torch.ones(2, 2)
    with torch.autocast("cpu", enabled=False):  # which restores the settings
        torch.set_autocast_enabled(True)
        assert (square @ square).dtype is torch.float32
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", torch.float16)
        torch.set_autocast_cache_enabled(False)
        assert (square @ square).dtype is torch.float16
        assert not torch.is_autocast_cache_enabled()
        with pytest.raises(ValueError, match="int64"):
            torch.set_autocast_dtype("cpu", torch.int64)
