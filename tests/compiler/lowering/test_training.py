"""Backward passes run natively, and give eager's gradients."""

import random

import pytest

import opweave as torch
from opweave.nn import functional as F
from tests.compiler.graphs import assert_same, compiled, copies


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def trained(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def native_kernels(function, *args, tolerance=2e-4):
    """The kernels of both passes, none of which may be Python's, after checking the gradients."""
    own, theirs = copies(args), copies(args)
    run = compiled(function, *own)
    found, expected = run(*own), function(*theirs)
    seed = torch.randn_like(expected)
    found.backward(seed)
    expected.backward(seed)
    assert_same((found, own), (expected, theirs), tolerance)
    assert_same([each.grad for each in own], [each.grad for each in theirs], tolerance)
    assert not [name for name in run.kernels if name.startswith(("python", "eager"))]
    return run.kernels


@pytest.mark.parametrize("dims", [(0,), (0, 1), (1,), (0, 2), (0, 1, 2)])
def test_sums_and_means_over_any_dimensions(dims):
    (x,) = trained((300, 3, 11))
    native_kernels(lambda x: x.sum(dims), x)
    native_kernels(lambda x: x.permute(2, 0, 1).mean(dims, True), x)
    native_kernels(
        lambda x: x[::2].mean(dims), x.detach().bfloat16().requires_grad_(), tolerance=1e-2
    )


def test_norms():
    x, weight, bias = trained((70, 3, 10), (3, 10), (3, 10))
    native_kernels(lambda x, w, b: F.layer_norm(x, (3, 10), w, b), x, weight, bias)
    native_kernels(lambda x, b: F.layer_norm(x, (3, 10), None, b), x.detach(), bias)
    native_kernels(lambda x, w: F.rms_norm(x, (3, 10), w), x, weight)
    native_kernels(lambda x: F.rms_norm(x.mT, (3,)), x)


@pytest.mark.parametrize("layout", ["rows", "planes", "channels last"])
def test_batch_norm(layout):
    def block(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training=True).relu()

    x, weight, bias = trained((9, 5) if layout == "rows" else (4, 5, 3, 7), (5,), (5,))
    if layout == "channels last":
        x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert "batch_norm + relu" in native_kernels(block, x, weight, bias, *torch.ones(2, 5).unbind())
    native_kernels(lambda x: F.batch_norm(x, None, None, training=True), x)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(reduction):
    def loss(x, target, weight=None):
        return F.cross_entropy(x, target, weight, ignore_index=2, reduction=reduction)

    (x,), target = trained((40, 13)), torch.randint(13, (40,))
    native_kernels(loss, x, target, torch.rand(13))
    native_kernels(lambda x, target: loss(x[0], target), x, torch.tensor(4))
    with pytest.raises(IndexError, match="Target 13 is out of bounds"):
        compiled(loss, x, target)(x, torch.full((40,), 13))


def test_lookups():
    (table,), index = trained((9, 20)), torch.randint(9, (6, 5))
    native_kernels(lambda table, index: F.embedding(index, table, padding_idx=3), table, index)
    native_kernels(lambda table, index: table.gather(1, index), table, index)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, (4, 2)),
    ],
)
def test_pooling(pool):
    native_kernels(pool, *trained((2, 3, 9, 11)))


def test_random_convolutions():
    choose = random.Random(0).choice
    for _ in range(12):
        rank, groups, batch = choose([1, 2, 2, 3]), choose([1, 1, 2]), choose([1, 5])
        taps, *sliding = (
            [choose(each) for _ in range(rank)]
            for each in ([1, 2, 3], [1, 1, 2, 3], [0, 1, 3], [1, 2])
        )
        convolve = getattr(F, f"conv{rank}d")
        shapes = (batch, 8 * groups, *[7] * rank), (9 * groups, 8, *taps), (9 * groups,)
        native_kernels(
            lambda *args, run=convolve, options=(*sliding, groups): run(*args, *options),
            *trained(*shapes, dtype=torch.float64),
            tolerance=1e-10,
        )
    args = trained((2, 32, 10, 10), (32, 32, 3, 3))
    native_kernels(lambda x, w: F.conv2d(x, w, padding=1), *args, tolerance=1e-3)


def test_the_gradients_of_attention_are_written_where_they_are_joined():
    def attend(x):
        query, key, value = x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    assert native_kernels(attend, *trained((2, 20, 48))) == ["attention", "attention backward"]


def test_cheap_values_are_computed_again_instead_of_saved():
    kernels = native_kernels(lambda x: 0.5 * x * (1 + (x**3).tanh()), *trained((4, 9)))
    assert kernels[:2] == ["pow + tanh", "mul + add + mul"]
