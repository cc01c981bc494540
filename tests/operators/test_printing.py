from math import inf, nan

import pytest

import opweave as torch
from opweave import tensor


class Marked(torch.Tensor):
    pass


# Options, a tensor, and the text that PyTorch 2.13 prints.
FROM_PYTORCH = [
    ({}, tensor([1e-5, 1.0]), "tensor([1.0000e-05, 1.0000e+00])"),
    ({}, tensor([1e8, -1e8]), "tensor([ 100000000., -100000000.])"),
    ({}, tensor([0.0, nan, -inf, 10]), "tensor([ 0., nan, -inf, 10.])"),
    ({}, tensor([1 + 2j, -3.5 - 100j]), "tensor([ 1.0000+2.j, -3.5000-100.j])"),
    ({}, tensor([True, False]), "tensor([ True, False])"),
    ({}, tensor(2.5, dtype=torch.bfloat16), "tensor(2.5000, dtype=torch.bfloat16)"),
    ({}, torch.empty(0, 3), "tensor([], size=(0, 3))"),
    ({}, torch.empty(0).long(), "tensor([], dtype=torch.int64)"),
    ({}, torch.empty(2, device="meta"), "tensor(..., device='meta', size=(2,))"),
    ({}, torch.zeros(2, 1, 2), "tensor([[[0., 0.]],\n\n        [[0., 0.]]])"),
    ({}, torch.ones(2, requires_grad=True) * 2, "tensor([2., 2.], grad_fn=<MulBackward0>)"),
    (
        {},
        (torch.arange(8) / 8).double().requires_grad_(),
        "tensor([0.0000, 0.1250, 0.2500, 0.3750, 0.5000, 0.6250, 0.7500, 0.8750],\n"
        "       dtype=torch.float64, requires_grad=True)",
    ),
    (
        {},
        torch.arange(2000.0),
        "tensor([0.0000e+00, 1.0000e+00, 2.0000e+00,  ..., 1.9970e+03, 1.9980e+03,\n"
        "        1.9990e+03])",
    ),
    ({}, torch.ones(2, 1).as_subclass(Marked), "Marked([[1.],\n        [1.]])"),
    (
        {"threshold": 5, "edgeitems": 1},
        torch.arange(12).view(3, 4),
        "tensor([[ 0,  ...,  3],\n        ...,\n        [ 8,  ..., 11]])",
    ),
    ({"threshold": 5, "edgeitems": 0}, torch.arange(12), "tensor([...], size=(12,))"),
    ({"sci_mode": False, "precision": 2}, tensor([1e-5, 2000.5]), "tensor([   0.00, 2000.50])"),
    ({"linewidth": 20}, torch.arange(6), "tensor([0, 1, 2, 3,\n        4, 5])"),
    ({"profile": "short"}, tensor(1 / 3), "tensor(0.33)"),
]


@pytest.mark.parametrize(("options", "value", "text"), FROM_PYTORCH, ids=range(len(FROM_PYTORCH)))
def test_text_matches_pytorch(options, value, text):
    torch.set_printoptions(**options)
    try:
        assert repr(value) == str(value) == text
    finally:
        torch.set_printoptions(profile="default")


def test_only_the_shown_part_of_a_huge_tensor_is_read():
    assert repr(torch.ones(1).expand(1 << 50)) == "tensor([1., 1., 1.,  ..., 1., 1., 1.])"


def test_format():
    assert f"{tensor(1.5):.2f} {tensor(2)} {tensor([1.5])}" == "1.50 2 tensor([1.5000])"
    with pytest.raises(TypeError):
        format(tensor([1.5]), ".2f")
