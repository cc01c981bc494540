import pytest

import opweave as torch
from opweave.testing import make_tensor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8, torch.int64])
def test_values_stay_in_range(dtype):
    made = make_tensor((50, 40), dtype=dtype, device="cpu", low=2, high=4)
    assert (made.shape, made.dtype) == ((50, 40), dtype)
    assert 2 <= made.min() < made.max() < 4


def test_options():
    made = make_tensor(
        2, 3, dtype=torch.cfloat, device="cpu", noncontiguous=True, requires_grad=True
    )
    assert made.shape == (2, 3) and made.is_leaf and not made.is_contiguous()
    assert make_tensor(99, dtype=torch.bool, device="cpu", exclude_zero=True).all()
    with pytest.raises(ValueError, match="holds no value"):
        make_tensor(1, dtype=torch.uint8, device="cpu", low=300, high=400)
