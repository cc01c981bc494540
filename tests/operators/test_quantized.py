import copy
import pickle

import pytest

import opweave as torch
from opweave.ao.nn import quantized as layers

X = torch.arange(12.0).view(3, 4)


def per_tensor():
    return torch.quantize_per_tensor(X, 0.5, 3, torch.quint8)


def per_channel():
    scales, zero_points = torch.tensor([1, 0.5, 0.25]), torch.tensor([0, 1, -2])
    return torch.quantize_per_channel(X, scales, zero_points, 0, torch.qint8)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.quint8, [0, 4, 4, 6, 255]),
        (torch.qint8, [-128, 4, 4, 6, 127]),
        (torch.qint32, [-1997, 4, 4, 6, 2**31 - 1]),
    ],
)
def test_values_round_and_saturate(dtype, expected):
    q = torch.quantize_per_tensor(torch.tensor([-1000, 0.25, 0.6, 1.25, 1e20]), 0.5, 3, dtype)
    assert q.int_repr().tolist() == expected
    assert q.is_quantized and q.dtype is dtype and q.qscheme() is torch.per_tensor_affine
    assert (q.q_scale(), q.q_zero_point(), q[2].item()) == (0.5, 3, 0.5)


KEEPING = [
    lambda x: x.t(),
    lambda x: x[1],
    lambda x: x[1:, ::2],
    lambda x: x[:, 2],
    lambda x: x.unsqueeze(0).expand(2, 3, 4),
    lambda x: x.view(3, 2, 2),
    lambda x: x.t().contiguous(),
    lambda x: x.split(2)[1],
    lambda x: x.unbind()[2],
    lambda x: x.data,
    copy.deepcopy,
]
MIXING = [lambda x: x.t().reshape(-1), lambda x: x.view(2, 6), lambda x: x[[2, 0]]]


@pytest.mark.parametrize("move", KEEPING + MIXING)
def test_moving_elements_keeps_their_values(move):
    assert torch.equal(move(per_tensor()).dequantize(), move(X))
    if move in KEEPING:
        assert torch.equal(move(per_channel()).dequantize(), move(X))
    else:
        with pytest.raises(RuntimeError, match="channels"):
            move(per_channel())


def test_channels_follow_a_view():
    q = per_channel()[1:].t()
    assert (q.qscheme(), q.q_per_channel_axis()) == (torch.per_channel_affine, 1)
    assert q.q_per_channel_scales().tolist() == [0.5, 0.25]
    assert q.q_per_channel_zero_points().tolist() == [1, -2]


def test_printing_shows_values_and_parameters():
    assert repr(per_tensor()[0]) == (
        "tensor([0., 1., 2., 3.], size=(4,), dtype=torch.quint8,\n"
        "       quantization_scheme=torch.per_tensor_affine, scale=0.5, zero_point=3)"
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_hardswish_requantizes(device):
    x = torch.tensor([-4.0, -1.0, 0.0, 1.0, 2.0, 5.0], device=device)
    model = torch.nn.Sequential(
        layers.Quantize(0.5, 128, torch.quint8), layers.Hardswish(0.25, 10), layers.DeQuantize()
    )
    y = model(x)
    assert (y.shape, y.dtype) == (x.shape, torch.float32)
    assert y.is_meta or y.tolist() == [0, -0.25, 0, 0.75, 1.75, 5]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda q: q + q,
        lambda q: X * q,
        lambda q: q.sum(),
        lambda q: q.float(),
        lambda q: q.zero_(),
        lambda q: X.clone().copy_(q),
        lambda q: q.view(torch.int8),
        lambda q: X.to(q.dtype),
        lambda q: torch.zeros(2, dtype=q.dtype),
        lambda q: q.q_per_channel_axis(),
        lambda q: torch.quantize_per_tensor(X, 1.0, 300, q.dtype),
        lambda q: torch.quantize_per_tensor(X.double(), 1.0, 0, q.dtype),
    ],
)
def test_everything_else_is_refused(misuse):
    with pytest.raises(RuntimeError, match=r"quant|quint8|affine"):
        misuse(per_tensor())


def test_the_integers_do_not_leak_as_values():
    with pytest.raises(TypeError, match="dequantize"):
        per_tensor().numpy()
    assert per_tensor().tolist() == X.tolist()


@pytest.mark.parametrize("per_channel", [False, True])
def test_pickling_keeps_the_integers_and_their_meaning(per_channel):
    grid, scales = torch.arange(6.0).view(2, 3), torch.tensor([0.5, 0.25])
    by_channel = torch.quantize_per_channel(grid, scales, torch.tensor([0, 1]), 0, torch.quint8)
    q = by_channel if per_channel else torch.quantize_per_tensor(grid, 0.5, 1, torch.qint32).t()
    twin = pickle.loads(pickle.dumps(q))
    assert (twin.dtype, twin.qscheme(), twin.stride()) == (q.dtype, q.qscheme(), q.stride())
    assert twin.int_repr().equal(q.int_repr()) and twin.dequantize().equal(q.dequantize())


def test_dequantize_gives_float32_back_and_converts_the_rest():
    x = torch.ones(2, requires_grad=True)
    assert x.dequantize() is x and torch.dequantize(x) is x
    found = torch.dequantize(torch.tensor([3], dtype=torch.int32))
    assert (found.dtype, found.tolist()) == (torch.float32, [3.0])
