"""Lowerings at sizes other than the example's."""

import onnx
import pytest

import opweave as torch
from opweave import nn
from opweave.control_flow import scan
from opweave.nn import functional as F
from opweave.testing import assert_close
from opweave.utils._pytree import tree_leaves

attention = F.scaled_dot_product_attention


def written(x):
    y = x.clone()
    y[:, 0] += 1
    y[..., 1::2] = x[..., 1::2].sin()
    y.diagonal(0, -2, -1).zero_()
    y[y > 1] = 7
    y[:, [1, 0], :, [0, -1]] = 3
    return y


def branches(x):
    (y,) = torch.while_loop(lambda y: y.sum() > 1, lambda y: (y / 2,), (x.abs(),))
    return torch.cond(x.sum() > 0, lambda: y * x.shape[2], lambda: -y + torch.ones(1))


def masked_rows(x):
    mask = (x[:, :1, :, :1] > 0) & (x[:, :1, :, :1] > -1).mT
    return attention(x, x, x, mask), attention(x, x, x, mask.float().log())


def spectrum(x):
    signal = x.flatten(1).repeat(1, 4)
    return torch.stft(signal, 8, 2, window=torch.hann_window(8), return_complex=True)


def resize(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


FUNCTIONS = {
    "writes": written,
    "branches": branches,
    "scan": lambda x: scan(lambda c, row: (c + row, c * row), x[:, :, 0], x, dim=2),
    "running": lambda x: (x.cumprod(2), *x.cummax(3), x.logcumsumexp(0)),
    "causal": lambda x: attention(x, x[:, :, 1:], x[:, :, 1:], is_causal=True),
    "grouped": lambda x: attention(x.repeat(1, 2, 1, 1), x, x, enable_gqa=True, scale=0.3),
    "masked rows": masked_rows,
    "stft": spectrum,
    "fft": lambda x: (torch.fft.irfft2(torch.fft.rfft2(x) * 1j), torch.fft.ifft(x, dim=2)),
    "long fft": lambda x: torch.fft.rfft(x[:1, :1, :1], 1024, norm="ortho"),
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (3, 2)), *F.adaptive_max_pool2d(x, 3, True)),
    "pooling": lambda x: (
        F.max_pool2d(x, 2, ceil_mode=True),
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "nearest": resize("nearest", scale_factor=2),
    "nearest to a size": resize("nearest-exact", size=(7, 3)),
    "bilinear": resize("bilinear", scale_factor=1.7),
    "bicubic": resize("bicubic", size=(1, 9), align_corners=True),
    "antialias": resize("bicubic", size=(3, 2), antialias=True),
    "grid": lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1), align_corners=False),
    "norms": lambda x: (F.group_norm(x, 2), F.rms_norm(x[..., :2], (2,)), x.var(2), x.norm(dim=3)),
    "padding": lambda x: [F.pad(x, (1, 0, 1, 1), mode) for mode in ("constant", "reflect")],
    "sizes": lambda x: x / x.shape[2] ** 0.5 + torch.arange(x.shape[3]) % (x.shape[2] // 2),
    "sizes from data": lambda x: (x[x > 0], x.nonzero(), torch.ones(x.argmax().item() + 1)),
    "shapes": lambda x: (x.roll(1, 2), x.unfold(3, 2, 1), x[:, :, -1], x.flip(2), x.mT.flatten()),
    "sorting": lambda x: (*x.sort(2), *x.topk(2), *x.log().max(2)),
}


@pytest.mark.parametrize("opset", [14, 23])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_sizes(name, opset):
    function, generator = FUNCTIONS[name], torch.Generator().manual_seed(0)
    x, *others = (
        torch.randn(shape, generator=generator)
        for shape in ((2, 2, 4, 6), (1, 2, 7, 5), (3, 2, 3, 9))
    )
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    program = torch.onnx.export(function, x, opset_version=opset, dynamic_axes=axes)
    onnx.checker.check_model(program.model_proto, full_check=True)
    for each in others:
        expected = tree_leaves(function(each))
        assert_close(program(each), expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_batch_norm_uses_the_batch_when_training():
    norm, x = nn.BatchNorm1d(2, momentum=0.25), torch.randn(5, 2)
    program = torch.onnx.export(norm, x, training=torch.onnx.TrainingMode.TRAINING)
    (node,) = (each for each in program.model.graph if each.op_type == "BatchNormalization")
    assert node.attributes["momentum"].value == 0.75 and norm.running_mean.tolist() == [0, 0]
    for _ in range(2):
        assert_close(program(x)[0], norm(x))


def test_quantized_hardswish_requantizes():
    layers = torch.ao.nn.quantized
    steps = layers.Quantize(0.5, 128, torch.quint8), layers.Hardswish(0.25, 10), layers.DeQuantize()
    x = torch.tensor([-4.0, -1.0, 0.0, 1.0, 2.0, 5.0])
    program = torch.onnx.export(nn.Sequential(*steps), x, opset_version=14)
    assert program(x)[0].tolist() == [0, -0.25, 0, 0.75, 1.75, 5]


def test_random_draws_are_independent_and_have_their_distributions():
    def draw(x):
        return (
            x.clone().uniform_(1, 3),
            torch.randn_like(x) - torch.randn_like(x),
            torch.randint_like(x, 4),
        )

    uniform, normal, whole = torch.onnx.export(draw, torch.ones(9999))(torch.ones(9999))
    assert_close([uniform.mean().item(), normal.var().item()], [2.0, 2.0], atol=0.25, rtol=0)
    assert whole.unique().tolist() == [0, 1, 2, 3]
