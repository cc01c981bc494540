import pytest

import opweave as torch
from opweave.nn import functional as F


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
@pytest.mark.parametrize("last", [0, 1])
def test_channels_stay_last_if_either_operand_has_them_last(convolve, last):
    operands = [torch.randn(2, 4, 6, 5), torch.randn(4, 4, 3, 3)]
    expected = convolve(*operands, stride=2)
    operands[last] = operands[last].contiguous(memory_format=torch.channels_last)
    result = convolve(*operands, stride=2)
    assert expected.is_contiguous() and result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_reference_kernels_agree_forward_and_backward(convolve):
    shapes = (2, 4, 7, 6), (4, 2, 3, 2), (4,)
    operands = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]

    def run():
        result = convolve(*operands, stride=(2, 3), padding=1, dilation=(2, 1), groups=2)
        return result, torch.autograd.grad(result.square().sum(), operands)

    with torch.backends.mkldnn.flags(enabled=False):
        reference = run()
    torch.testing.assert_close(run(), reference)
