import random

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.compiler.ir import Ref
from opweave.compiler.layouts import translated
from opweave.nn import functional as F
from tests.compiler.graphs import Lambda, Model

VIEWS = [
    lambda x: x.flatten(2),
    lambda x: x.flatten(1),
    lambda x: x.flatten(2).transpose(1, 2),
    lambda x: x[:, 1::2, :, 2:],
    lambda x: x[1, :, 2],
    lambda x: x.unflatten(1, (2, -1)),
    lambda x: x.flatten()[7:40],
    lambda x: x.diagonal(0, 1, 3),
    lambda x: x.unfold(3, 2, 1),
    lambda x: x[:, :1].expand(x.shape),
]


@pytest.mark.parametrize("view", VIEWS)
def test_a_translated_view_shows_the_same_values(view):
    first = torch.arange(2 * 4 * 3 * 5).view(2, 4, 3, 5)
    last, shown = first.contiguous(memory_format=torch.channels_last), view(first)
    old, new = (Ref.fresh(x.dtype, x.shape, x.stride()) for x in (first, last))
    ref = old._replace(shape=shown.shape, strides=shown.stride()).moved(shown.storage_offset())
    found = translated(ref, old, new)
    assert (found is None) == (view in (VIEWS[1], VIEWS[6]))
    if found is not None:
        assert torch.equal(last.as_strided(found.shape, found.strides, found.offset // 8), shown)


def test_a_network_stays_channels_last_from_end_to_end():
    def network(x, stem, norm, depthwise, inner, head):
        x = F.max_pool2d(F.silu(norm(stem(x))), 3, 2, 1)
        return head((inner(depthwise(x)) + x).relu().mean((2, 3)))

    convolutions = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 32, 3, padding=1)
    layers = nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), *convolutions, nn.Linear(32, 5)
    kernels = Model(Lambda(network, *layers)).kernels(torch.randn(2, 3, 30, 27))
    assert {"group_norm + silu", "packed convolution + add + relu"} <= set(kernels)
    assert not any(word in name for name in kernels for word in ("python", "copy", "transpose"))


def test_an_infinite_pixel_reaches_only_its_neighbours():
    x = torch.randn(1, 64, 20, 20)
    x[0, 3, 9, 9] = np.inf
    Model(nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2))).kernels(x)


def test_sibling_projections_are_one_product_that_attention_reads_in_place():
    def attend(x, *layers):
        heads = [f(x).unflatten(-1, (2, -1)).transpose(1, 2).contiguous() for f in layers]
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).contiguous()

    layers = nn.Linear(24, 32), nn.Linear(24, 32, bias=False), nn.Linear(24, 16)
    assert Model(Lambda(attend, *layers)).kernels(torch.randn(2, 11, 24))[0] == "packed matmul"
    layers = [nn.Linear(24, 32) for _ in range(3)]
    kernels = Model(Lambda(attend, *layers)).kernels(torch.randn(2, 11, 24))
    assert kernels == ["packed matmul", "attention"]


def test_one_program_serves_images_of_any_size():
    layers = nn.Conv2d(3, 32, 3, 2), nn.GroupNorm(4, 32), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2)
    model = Model(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), dynamic=True)
    for batch, height, width in [(2, 20, 23), (3, 21, 40), (5, 37, 13), (2, 9, 9)]:
        assert "packed convolution" in model.kernels(torch.randn(batch, 3, height, width))
    assert len(model.graphs) == 1


def random_step(pick, rank):
    """A function of images with 16 channels, and the layers that it needs."""
    conv, pool = getattr(nn, f"Conv{rank}d"), getattr(F, f"max_pool{rank}d")
    taps, groups = pick.choice((1, 3)), pick.choice((1, 1, 2, 16))
    layer = conv(16, 16, taps, pick.choice((1, 1, 2)), taps // 2, groups=groups)
    plain = [
        lambda x: x * x.mean(tuple(range(2, 2 + rank)), keepdim=True),
        lambda x: pool(x, 3, 1, 1),
        lambda x: x + pool(x.cumsum(-1), 2, 1, 1, return_indices=True)[1][..., :1].sum() * 0,
        lambda x: getattr(F, f"adaptive_avg_pool{rank}d")(x, 3),
        lambda x: torch.cat([x[:, 8:], x[:, :8].relu()], 1),
        lambda x: x.flatten(1).flip(1).view(x.shape),
        lambda x: x.transpose(-1, 2).softmax(1),
        lambda x: F.pad(x, (1, 0)),
        lambda x: F.pad(x, (0, 0)),
        lambda x: x.double().tanh().float(),
        lambda x: x.clone().mul_(2),
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.layer_norm(x.movedim(1, -1), (16,)).movedim(-1, 1),
    ]
    return pick.choice([layer] * 8 + [nn.GroupNorm(2, 16), *map(Lambda, plain)])


@pytest.mark.parametrize("seed", range(18))
def test_random_networks(seed):
    def network(x, *steps):
        results = [x]
        for step in steps:
            results.append(step(results[-1]))
        return results[-1], results[kept]

    torch.manual_seed(seed)
    pick, rank = random.Random(seed), 1 + seed % 3
    steps, kept = [random_step(pick, rank) for _ in range(7)], pick.randrange(1, 7)
    x = torch.randn(pick.choice((1, 2)), 16, *(pick.randint(4, 7) for _ in range(rank)))
    Model(Lambda(network, *steps)).kernels(
        x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 4 == 0 else x
    )


@pytest.mark.parametrize("pad", [(0, 0), (1, 2), (0, 1, 3, 0, 1, 1), (2, -1)])
def test_padding_follows_the_channels(pad):
    def padded(x, first, second):
        return (y := second(F.pad(first(x), pad[:4], value=2)).relu()), F.pad(y, pad, value=-1)

    layers = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8)
    kernels = Model(Lambda(padded, *layers)).kernels(torch.randn(2, 3, 5, 300))
    assert "convolution + relu" in kernels
    assert ("python: constant_pad_nd" in kernels) == (min(pad) < 0)
