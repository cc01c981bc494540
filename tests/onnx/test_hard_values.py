"""Values and sizes at which ONNX's operators, or ONNX Runtime's, part from eager calls."""

from functools import partial
from math import inf, nan

import numpy as np
import onnx
import onnx.reference
import pytest

import opweave as torch
from opweave.nn import functional as F
from opweave.onnx.errors import OnnxExporterError, UnsupportedOperatorError
from opweave.testing import assert_close
from opweave.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore")
_SIZES = [0, 1e-30, 1e-4, 0.5, 1, 2, 2.5, 5, 9, 25, 80, 700, 1e9, 1e30, inf]
FLOATS = [*_SIZES, *(-float(each) for each in _SIZES), nan]
_COUNTS = [0, 1, 2, 3, 31, 40, 62, 63, 64, 2**31, 2**32 + 2**31, 2**53 + 1, 2**63 - 1]
INTEGERS = [*_COUNTS, *(-1 - each for each in _COUNTS)]


def check(function, *args, example=None, opset=20, rtol=1e-4, atol=1e-36):
    """With an example, every axis of the first argument is dynamic."""
    axes = {} if example is None else {"x": list(range(example.ndim))}
    given = args if example is None else (example, *args[1:])
    program = torch.onnx.export(
        function, given, input_names=["x"], dynamic_axes=axes, opset_version=opset
    )
    onnx.checker.check_model(program.model_proto, full_check=True)
    for found, expected in zip(program(*args), tree_leaves(function(*args)), strict=True):
        exact = not (expected.is_floating_point() or expected.is_complex())
        tolerances = {"rtol": 0, "atol": 0} if exact else {"rtol": rtol, "atol": atol}
        assert_close(found, expected, equal_nan=True, **tolerances)


def pairs(first, second, dtype):
    rows = torch.tensor(first, dtype=dtype), torch.tensor(second, dtype=dtype)
    return [each.flatten() for each in torch.meshgrid(*rows, indexing="ij")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_keep_their_relative_precision(dtype):
    def function(x):
        names = "erf erfc sigmoid tanh exp expm1 log1p lgamma relu sign trunc rsqrt".split()  # noqa: SIM905
        clamps = x.clamp(min=0), x.clamp(max=0), x.clamp(nan, 1), x.clamp(2, 1)
        return *(getattr(x, name)() for name in names), *clamps, F.softplus(x), F.logsigmoid(x)

    x = torch.tensor(FLOATS + np.linspace(-8.7, 8.9, 40).tolist(), dtype=dtype)
    check(function, x, rtol=1e-4 if dtype is torch.float32 else 1e-11, atol=torch.finfo(dtype).tiny)


def test_functions_of_two_floats():
    def function(x, y):
        names = "atan2 hypot copysign ldexp maximum fmin fmod remainder floor_divide logaddexp pow"
        return *(getattr(x, name)(y) for name in names.split()), torch.complex(x, y).abs()

    check(function, *pairs(FLOATS, FLOATS, torch.float32))


def test_complex_quotients_do_not_overflow():
    z = torch.tensor([1e-25 + 2e-25j, -3 + 1j, 1e25 - 3e25j, 1e25j])
    check(lambda x: (1 / x, x / (x + x.real)), z)


def test_integers_are_exact_and_wrap():
    def function(x, y):
        quotients = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 7, x % -1
        return *quotients, x**y, x**5, x >> y, x << y, x.maximum(y), x.relu(), x.sign()

    check(function, *pairs(INTEGERS, INTEGERS[1:], torch.int64))
    table = torch.tensor(INTEGERS).view(2, -1)
    check(lambda x: (x.sum(), x.sum(0), x.prod(0), x.amax(1), x.cumsum(1), x @ x.T), table)


def test_half_precision_takes_numbers_that_it_cannot_hold():
    x = torch.tensor([1e-4, 0, 6e4, 0.1], dtype=torch.float16)
    check(lambda x: (x * 1e5, x / 1e6, x * 1e-9, x - 0.1, x.add(x, alpha=1e5)), x, rtol=2e-3)
    check(lambda x, y: x * y, x, torch.tensor(1e5), rtol=2e-3)


def test_casts_wrap_or_saturate():
    x = torch.tensor([300.0, -1, -200.5, 1e6])
    check(lambda x: (x.byte(), x.char(), x.byte() < 300, x.byte() == -1), x)
    check(lambda x: [x.to(each).float() for each in (torch.float8_e4m3fn, torch.float8_e5m2)], x)
    with pytest.raises(UnsupportedOperatorError, match="float8"):
        torch.onnx.export(lambda x: x.to(torch.float8_e5m2).float(), x, opset_version=17)


ORDERS = {
    "max_pool": lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 1, dilation=2)),
    "rectified": lambda x: (
        F.max_pool2d(x.relu(), 3, 2, 1),
        F.max_pool2d(x.relu(), 3, ceil_mode=True),
    ),
    "indices": lambda x: (
        F.max_pool2d(x, 3, 2, 1, 1, False, True),
        F.adaptive_max_pool2d(x, 3, True),
    ),
    "extremes": lambda x: (x.max(3), x.min(1), x.amax(), x.cummax(2), x.median(3)[0]),
    "sort": lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True), x.topk(3)[0]),
    "unique": lambda x: x[0, 0, :, :2].sign().add(x[0, 1, :, :2] * 0).unique(True, True, True, 0),
    "search": lambda x: (
        torch.searchsorted(x.sort()[0], x),
        torch.bucketize(x, x[0, 0, 0].sort()[0], right=True),
    ),
    "scatter": lambda x: x.scatter_reduce(3, torch.arange(16).expand(x.shape) // 3, x, "amax"),
    "softmax": lambda x: (x.softmax(1), x.double().log_softmax(3)),
    "antialias": lambda x: F.interpolate(x.clamp(-9, 9), (3, 5), mode="bicubic", antialias=True),
    "grid": lambda x: [
        F.grid_sample(x.nan_to_num(0, 0, 0).tanh(), x[..., :2] / 64, "bilinear", padding, False)
        for padding in ("zeros", "border")
    ],
    "causal": lambda x: F.scaled_dot_product_attention(
        y := x.nan_to_num(0, 0, 0).tanh(), x.where(x != torch.finfo().max, 0), y, is_causal=True
    ),
}


@pytest.mark.parametrize(
    ("values", "share"), [([nan], 0.02), ([-inf], 0.9), ([nan, inf, -inf, torch.finfo().max], 0.3)]
)
@pytest.mark.parametrize("name", ORDERS)
def test_values_that_are_not_finite(name, values, share):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 16, 8, 16))
    x = np.where(rng.random(x.shape) < share, rng.choice(values, x.shape), x)
    check(ORDERS[name], torch.tensor(x, dtype=torch.float32), atol=1e-5)


def test_long_sums_keep_their_precision():
    def function(x):
        image = x.T.unsqueeze(0)
        sums = x.sum(0), x.sum(), x.mean(0), x.cumsum(0), x.norm(dim=0)
        return *sums, F.adaptive_avg_pool2d(image[None], 1), F.group_norm(image, 1), x.var(0)

    x = torch.full((480_000, 2), 0.1) + torch.tensor([0, 0.01])
    check(function, x, example=x[:5], rtol=2e-4, atol=1e-9)
    row = x[:, 0].contiguous()
    assert torch.onnx.export(lambda x: x @ x, row)(row)[0].item() == pytest.approx(4800)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_to_the_same_size_or_to_one(mode, antialias):
    def function(x):
        resize = partial(F.interpolate, x, mode=mode, antialias=antialias)
        nearest = [F.interpolate(x, scale_factor=each) for each in (1.1, 2.1)]
        return resize(scale_factor=1.1), resize(1, align_corners=True), nearest

    check(function, torch.randn(1, 2, 8, 7), atol=1e-5)


def test_norms_survive_large_values():
    x = torch.linspace(-1, 2, 64).view(1, 4, 16)
    check(lambda x: (F.group_norm(x, 2), F.layer_norm(x, (16,)), x.std(2)), x * 1e25, atol=1e-5)
    check(lambda x: x.var(2), x + 1e6)


def test_float64_is_specified_in_float64():
    def function(x):
        return F.layer_norm(x, (8,)), F.gelu(x - 1e6, approximate="tanh"), F.leaky_relu(-x, 0.1)

    x = torch.arange(8, dtype=torch.float64).view(1, 8) / 7 + 1e6
    model = torch.onnx.export(function, x, opset_version=23).model_proto
    found = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x.numpy()})
    assert_close([*map(torch.from_numpy, found)], [*function(x)], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 2, 0)])
def test_empty_inputs(shape):
    def function(x):
        whole = x.long().sum(2), x.long().prod(0)
        return x.mean(0), x.mean(-1), x.mean(), x.cumprod(2), x.unique(dim=0), *whole

    check(function, torch.ones(shape), example=torch.ones(3, 2, 4))
    check(lambda x: F.group_norm(x[:, :1], 1), torch.ones(shape), example=torch.ones(3, 2, 4))


@pytest.mark.parametrize("values", [[2.0, -1, 0, 5], [-1.0], [3.0]])
def test_assignment_by_mask_and_column(values):
    def function(x):
        table = x.new_zeros(x.shape[0], 2)
        table[x > 0, 1] = x[x > 0]
        table[x < 0, 0] = x[x == x.max()]  # one value for all
        return table

    check(function, torch.tensor(values), example=torch.arange(3.0))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda i: F.embedding(i, torch.ones(3, 2)), -1),
        (lambda i: torch.ones(3).index_select(0, i), -1),
        (lambda i: torch.ones(2, 3).gather(1, i.expand(2, 1)), -1),
        (lambda i: torch.ones(3).index_add(0, i, torch.ones(1)), -1),
        (lambda i: torch.ones(3).index_copy(0, i, torch.ones(1)), -1),
        (lambda i: torch.ones(3, 3).index_put((i * 0, i), torch.ones(1)), 3),
        (lambda i: F.one_hot(i, 3), 3),
        (lambda i: F.nll_loss(torch.ones(1, 3), i), -1),
        (lambda i: 7 // i, 0),
        (lambda i: i.fmod(i), 0),
        (lambda i: i.float().bernoulli(), 2),
    ],
)
def test_what_eager_calls_refuse_fails_the_run(function, bad):
    program = torch.onnx.export(function, torch.tensor([1]))
    assert_close(program(torch.tensor([1]))[0], function(torch.tensor([1])))
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.tensor([bad]))
    with pytest.raises(OnnxExporterError, match="Runtime failed"):
        program(torch.tensor([bad]))


@pytest.mark.parametrize(("heads", "length"), [(4, 3), (2, 1), (2, 5)])
def test_the_attention_operator_groups_heads_and_starts_its_triangle_at_the_top(heads, length):
    def function(*args):
        return F.scaled_dot_product_attention(*args, is_causal=True, enable_gqa=True)

    check(
        function, torch.randn(1, heads, length, 4), *torch.randn(2, 1, 2, 5, 4), opset=23, atol=1e-5
    )


@pytest.mark.parametrize("opset", [14, 20, 23])
def test_bfloat16_files_are_valid(opset):
    def function(x):
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return F.max_pool2d(F.conv2d(y, x), 1), x.topk(2), x.sin(), F.leaky_relu(x)

    x = torch.ones(1, 2, 4, 4, dtype=torch.bfloat16)
    program = torch.onnx.export(function, x, opset_version=opset)
    onnx.checker.check_model(program.model_proto, full_check=True)


def test_random_integers_fill_a_wide_range():
    drawn = torch.onnx.export(lambda x: torch.randint_like(x, 2**30), x := torch.ones(999).int())(x)
    assert (drawn[0] % 8).unique().numel() == 8 and 2**29 < drawn[0].max() < 2**30


def test_long_sums_along_a_dynamic_axis_are_exact():
    def function(x):
        x = x.unsqueeze(0)
        return x.softmax(1), x.log_softmax(1), x @ x.t(), F.linear(x, x), F.linear(x[None], x)

    program = torch.onnx.export(function, torch.ones(3), dynamic_axes={"x": [0]})
    for x in (torch.full((size,), 0.1) for size in (5, 2**21)):
        for found, expected in zip(program(x), function(x.double()), strict=True):
            assert_close(found, expected.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("opset", [14, 23])
@pytest.mark.parametrize("mask", [None, torch.tensor([[True, False]]), torch.tensor([[0.0, 1]])])
def test_attention_gives_zeros_for_a_row_of_minus_infinity(opset, mask):
    def function(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, mask)

    query = torch.tensor([[[[-inf, 0], [1, 2], [-1e30, 0], [nan, 0]]]])
    check(
        function,
        query,
        torch.tensor([[[[1e20, 1], [1e20, 2]]]]),
        torch.ones(1, 1, 2, 2),
        opset=opset,
    )


@pytest.mark.parametrize("corners", [False, True])
def test_linear_resizing_spreads_no_infinity_by_a_weight_of_zero(corners):
    x = torch.tensor([[1, inf, 2], [3, 4, -inf], [nan, 5, 6], [7, 8, 9]])[None, None]
    check(partial(F.interpolate, size=(7, 5), mode="bilinear", align_corners=corners), x)


def test_statistics_and_weighted_losses_do_not_overflow():
    def function(x):
        weights, classes = x[0, :, 0].abs(), torch.tensor([0, 1])
        return (
            torch.native_group_norm(x, None, None, 2, 2, 3, 1, 1e-5)[0],
            F.batch_norm(x, None, None, training=True),
            F.batch_norm(x, torch.zeros(2), torch.ones(2), training=True),
            F.nll_loss(x[..., 0], classes, weights),
        )

    check(function, torch.arange(1.0, 13).view(2, 2, 3) * 1e25)


def test_batch_norm_in_training_gives_its_running_statistics():
    norm, x = torch.nn.BatchNorm1d(2), torch.randn(3, 5, 2)
    program = torch.onnx.export(
        norm, (x[0],), training=torch.onnx.TrainingMode.TRAINING, verify=True
    )
    names = [each.name for each in program.model.graph.outputs]
    for batch in x:
        found = dict(zip(names, program(batch), strict=True))
        assert_close(found["output"], norm(batch))
        assert_close(found["running_mean_out"], norm.running_mean)
        assert_close(found["running_var_out"], norm.running_var)


def test_a_size_rounded_to_digits_is_refused():
    with pytest.raises(UnsupportedOperatorError, match="digits"):
        check(lambda x: x * round(x.shape[0], -1), torch.ones(7), example=torch.ones(3))


def test_the_largest_of_no_elements_is_refused():
    program = torch.onnx.export(lambda x: x.amax(0), torch.ones(2, 1), dynamic_axes={"x": [0]})
    with pytest.raises(Exception, match="need an element"):
        program(torch.ones(0, 1))
    check(lambda x: x.logsumexp(0), torch.ones(0, 1), example=torch.ones(2, 3))
