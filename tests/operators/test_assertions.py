import pytest

import opweave as torch


def test_only_a_single_nonzero_value_passes():
    assert torch._assert_async(torch.tensor([2.0], requires_grad=True)) is None
    assert torch._assert_async(torch.zeros((), device="meta")) is None
    with pytest.raises(RuntimeError, match="too cold"):
        torch._assert_async(torch.tensor(False), "too cold")
    with pytest.raises(RuntimeError, match="2 elements"):
        torch._assert_async(torch.ones(2))
