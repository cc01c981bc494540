"""What the table can't say about pointwise operators: special values, and the compiled loops."""

import operator
import sys

import numpy as np
import pytest
from scipy import special

import opweave as torch
from opweave.operators.declare.plans import NATIVE_FROM

aten = torch.ops.aten
INF, NAN = np.inf, np.nan
EDGES = [-INF, -1e4, -90, -7.3, -1, -0.5, -1e-6, -0.0, 0, 1e-20, 0.3, 1, 2, 25, 90, INF, NAN]
FORMULAS = {
    "sign": lambda x, y: x.sign(),
    "rsqrt": lambda x, y: x.rsqrt(),
    "cube": lambda x, y: x**3,
    "less": lambda x, y: x < y,
    "masked_fill": lambda x, y: x.masked_fill(x < y, -INF),
    "clamp": lambda x, y: x.clamp(-1, 2),
    "floor_divide": lambda x, y: x // y,
    "remainder": lambda x, y: x % y,
    "lerp": lambda x, y: x.lerp(y, 0.75),
    "logaddexp": torch.logaddexp,
    "xlogy": torch.xlogy,
    "erfinv": lambda x, y: x.erfinv(),
    "digamma": lambda x, y: x.digamma(),
    "gelu_backward": aten.gelu_backward,
    "silu_backward": aten.silu_backward,
    "tanh_gelu": lambda x, y: aten.gelu(x, approximate="tanh"),
    "elu": lambda x, y: aten.elu(x),
    "softplus": lambda x, y: aten.softplus(x),
    "mish": lambda x, y: aten.mish(x),
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS.keys())
def test_the_compiled_loop_agrees_with_numpy(formula):
    pairs = np.stack(np.meshgrid(EDGES, EDGES)).reshape(2, -1).astype(np.float32)
    copies = NATIVE_FROM // pairs.shape[1] + 1
    small = formula(*map(torch.from_numpy, pairs)).numpy()
    large = formula(*map(torch.from_numpy, np.tile(pairs, copies))).numpy()
    np.testing.assert_allclose(large, np.tile(small, copies), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    "name", ["pow", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor", "sub", "mul"]
)
def test_python_operators_work_plain_reflected_and_in_place(name):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    x = torch.tensor([1, 2, 5])
    assert plain(x, 3).numpy().tolist() == [plain(each, 3) for each in (1, 2, 5)]
    assert plain(7, x).numpy().tolist() == [plain(7, each) for each in (1, 2, 5)]
    assert in_place(x, 3) is x
    assert x.numpy().tolist() == [plain(each, 3) for each in (1, 2, 5)]


@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (torch.logaddexp, ([-INF, INF, -INF], [-INF, INF, 1]), [-INF, INF, 1]),
        (torch.xlogy, ([0.0, 0, 0], [0, INF, NAN]), [0, 0, NAN]),
        (torch.fmax, ([NAN, 1, NAN], [2, NAN, NAN]), [2, 1, NAN]),
        (torch.maximum, ([NAN, 1], [2, NAN]), [NAN, NAN]),
        (torch.relu, ([NAN, -INF],), [NAN, 0]),
        (torch.sign, ([NAN, -INF],), [0, -1]),
        (torch.round, ([0.5, 1.5, -2.5],), [0, 2, -2]),
        (torch.digamma, ([0.0, -0.0, -1],), [-INF, INF, NAN]),
        (torch.erfinv, ([-1.0, 1, 2],), [-INF, INF, NAN]),
        (torch.ldexp, ([2.0**-100, 0], [200, 5000]), [2.0**100, 0]),
        (torch.pow, ([2, -1, 1], [-1, -3, -2]), [0, -1, 1]),
        (torch.nan_to_num, ([NAN, INF],), [0, np.finfo(np.float32).max]),
    ],
)
def test_special_values(function, operands, expected):
    np.testing.assert_array_equal(function(*map(torch.tensor, operands)).numpy(), expected)


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (torch.abs, 0.0, 0),
        (torch.relu, 0.0, 0),
        (lambda x: x.clamp(0, 1), 1.0, 1),
        (lambda x: x.maximum(torch.tensor(2.0)), 2.0, 0.5),
        (lambda x: x**0, 0.0, 0),
        (lambda x: 0**x, 2.0, 0),
        (lambda x: x.atan2(x), 0.0, 0),
        (lambda x: x.div(0, rounding_mode="trunc"), 1.0, 0),
    ],
)
def test_gradients_at_kinks(function, at, expected):
    x = torch.tensor(at, requires_grad=True)
    function(x).backward()
    assert x.grad.item() == expected


def test_numbers_wrap_in_integers_and_keep_their_precision_in_narrow_floats():
    assert (torch.tensor([100], dtype=torch.int8) * 3).item() == 44
    assert (torch.tensor([2.0**-10], dtype=torch.float16) * 2**20).item() == 1024
    one = torch.ones(1, dtype=torch.bfloat16)
    assert one.nextafter(one + 1).item() == 1 + 2**-7
    assert (one * 3).div(one * 0.3, rounding_mode="trunc").item() == 10


def test_erfinv_keeps_double_precision_in_the_tails():
    near = np.logspace(-15.9, -1, 50)
    y = np.concatenate([near, near - 1, [1e-300]])
    np.testing.assert_allclose(torch.from_numpy(y).erfinv().numpy(), special.erfinv(y), rtol=1e-14)


def test_methods_written_by_hand_work_in_place():
    x = torch.tensor([2.0], dtype=torch.float64)
    assert x.float_power_(2).polygamma_(1) is x
    assert x.item() == pytest.approx(special.polygamma(1, 4))
    with pytest.raises(RuntimeError, match="float32"):
        torch.ones(1).float_power_(2)


def test_only_rare_functions_need_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    x = torch.tensor(0.5, requires_grad=True)
    (x.digamma() + x.erfinv() + x.lgamma()).backward()
    assert x.grad.isfinite()
    with pytest.raises(ModuleNotFoundError, match="pip install scipy"):
        torch.special.i1(x)
