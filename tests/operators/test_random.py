import math

import numpy as np
import pytest

import opweave as torch
from opweave import empty

# What PyTorch 2.13 gives on the CPU after `manual_seed(1)`: the last three values, then one `rand`.
FROM_PYTORCH = [
    (lambda: torch.rand(5), [0.4031, 0.7347, 0.0293, 0.7999]),
    (lambda: torch.rand(5, dtype=torch.float64), [0.2343, 0.1771, 0.5561, 0.6387]),
    (lambda: torch.rand(5, dtype=torch.bfloat16), [0.4023, 0.7344, 0.0293, 0.7999]),
    (lambda: torch.randn(5), [0.0617, 0.6213, -0.4519, 0.6826]),
    (lambda: torch.randn(40_003), [-0.1277, 0.6657, 0.8096, 0.29]),
    (lambda: torch.randn(32, dtype=torch.float64), [1.5797, 1.0834, 0.8897, 0.2197]),
    (lambda: torch.randn(20, dtype=torch.float16), [-0.6177, -0.7979, -0.1316, 0.83]),
    (lambda: torch.randn(20, dtype=torch.complex64).imag, [0.8374, 0.8226, -0.5957, 0.4766]),
    (lambda: torch.randn_like(empty(5, 6).t()), [-0.5107, -1.277, -0.988, 0.1768]),
    (lambda: torch.randint(-4, 10, (5,)), [0, 6, -1, 0.7999]),
    (
        lambda: torch.randint_like(empty(4).long(), 1 << 40),
        [605300724808, 1095766950793, 876169207429, 0.5695],
    ),
    (lambda: torch.randperm(1000), [513, 935, 639, 0.7186]),
    (lambda: empty(3, 4).t().uniform_(-2, 5), [3.1428, 3.2806, 1.6727, 0.6826]),
    (lambda: empty(4).int().random_(), [2135392491, 946286476, 1857819720, 0.0293]),
    (lambda: empty(9).bernoulli_(0.5), [1.0, 0.0, 0.0, 0.9371]),
    (lambda: torch.bernoulli(torch.rand(9)), [0.0, 1.0, 1.0, 0.9371]),
    (lambda: empty(5).exponential_(2), [0.1335, 0.0975, 0.406, 0.6387]),
    (lambda: empty(5).cauchy_(), [-1.1042, -1.608, 0.178, 0.6387]),
    (lambda: empty(5).log_normal_(), [3.0752, 9.4181, 1.101, 0.6826]),
    (lambda: empty(5).geometric_(0.2), [7.0, 8.0, 3.0, 0.6387]),
    (lambda: torch.normal(torch.ones(20), 2.0), [1.6715, 1.5507, 4.4326, 0.9391]),
    (lambda: torch.normal(1.0, torch.arange(4.0)), [1.2669, 1.1234, 2.864, 0.5695]),
    (lambda: torch.normal(1, 2, (3,)), [2.3227, 1.5338, 1.1234, 0.5695]),
    (lambda: torch.multinomial(torch.rand(3, 50), 1), [5, 44, 14, 0.6675]),
    (lambda: torch.multinomial(torch.rand(3, 50), 4), [49, 46, 16, 0.6675]),
    (lambda: torch.multinomial(torch.rand(50), 4, True), [8, 49, 40, 0.8045]),
    (lambda: torch.dropout(torch.rand(9), 0.5, True), [0.0, 1.5087, 1.139, 0.7718]),
    (lambda: torch.alpha_dropout(torch.rand(9), 0.5, True), [-0.7792, 1.4479, 1.284, 0.7718]),
    (lambda: torch.feature_dropout(torch.rand(2, 3, 2), 0.5, True), [0.0, 1.2774, 1.0493, 0.3398]),
    (lambda: torch.rrelu(-torch.rand(4), training=True), [-0.0452, -0.0971, -0.1086, 0.6826]),
]


@pytest.mark.parametrize(("draw", "expected"), FROM_PYTORCH, ids=range(len(FROM_PYTORCH)))
def test_a_seed_gives_pytorchs_values(draw, expected):
    torch.manual_seed(1)
    found = draw().flatten()[-3:].tolist() + torch.rand(1).tolist()
    assert found == pytest.approx(expected, rel=0, abs=1e-4)


@pytest.mark.parametrize("draw", [each for each, _ in FROM_PYTORCH], ids=range(len(FROM_PYTORCH)))
def test_meta_draws_nothing(draw):
    real, before = draw(), torch.get_rng_state().tolist()
    with torch.device("meta"):
        abstract = draw()
    assert (abstract.is_meta, abstract.shape, abstract.dtype) == (True, real.shape, real.dtype)
    assert torch.get_rng_state().tolist() == before


@pytest.mark.parametrize("count", [0, 1, 2, 3, 17, 500])
def test_randperm_is_the_sequential_shuffle(count):
    for seed in range(10):
        expected = list(range(count))
        for i, word in enumerate(np.random.RandomState(seed).randint(0, 1 << 32, count, "u4")):
            j = i + int(word) % (count - i)
            expected[i], expected[j] = expected[j], expected[i]
        source = torch.Generator().manual_seed(seed)
        assert torch.randperm(count, generator=source).tolist() == expected


def test_rounding_never_reaches_the_open_end():
    torch.manual_seed(0)
    assert torch.rand(10_000, dtype=torch.bfloat16).max() < 1


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_prefers_any_weight_to_none(replacement):
    weights = torch.tensor([0, 1e-44, 0, 3e38, 3e38]).expand(100, 5)
    assert set(torch.multinomial(weights, 3, replacement).flatten().tolist()) <= {1, 3, 4}


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda ones: torch.poisson(ones * 4), 4, 4),
        (lambda ones: torch.binomial(ones * 10, ones * 0.3), 3, 2.1),
        (lambda ones: torch._standard_gamma(ones * 0.5), 0.5, 0.5),
        (lambda ones: torch._sample_dirichlet(ones.view(-1, 2))[:, 0], 0.5, 1 / 12),
    ],
)
def test_moments(draw, mean, variance):
    torch.manual_seed(0)
    state, values = torch.get_rng_state(), draw(torch.ones(40_000)).numpy()
    assert (values.mean(), values.var()) == pytest.approx((mean, variance), rel=0.05)
    torch.set_rng_state(state)
    assert np.array_equal(draw(torch.ones(40_000)).numpy(), values)


@pytest.mark.parametrize(
    ("shape", "x"), [(0.01, 1e-9), (0.5, 0.3), (1, 5), (3, 1.9), (3, 2.1), (20, 15), (500, 510)]
)
def test_gamma_gradient_holds_the_quantile_still(shape, x):
    def cumulative(a):
        return sum(math.exp((a + n) * math.log(x) - x - math.lgamma(a + n + 1)) for n in range(400))

    density = math.exp((shape - 1) * math.log(x) - x - math.lgamma(shape))
    step = 1e-5 * shape
    expected = (cumulative(shape - step) - cumulative(shape + step)) / (2 * step * density)
    found = torch._standard_gamma_grad(*torch.tensor([shape, x], dtype=torch.float64))
    assert found.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "name", ["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"]
)
def test_dropout(name):
    apart, in_place = getattr(torch, name), getattr(torch, f"{name}_")
    x = torch.ones(4, 5, 2, requires_grad=True)
    assert apart(x, 0.5, False) is x and in_place(x, 0.5, False) is x and x._version == 0
    assert not apart(x, 1.0, True).any()
    torch.manual_seed(0)
    expected = apart(x, 0.5, True)
    torch.manual_seed(0)
    found = in_place(target := x.clone(), 0.5, True)
    assert found is target and found.tolist() == expected.tolist()
    found.sum().backward()
    assert (x.grad > 0).tolist() == (found > 0).tolist()


def test_native_dropout_returns_its_mask_and_gradient():
    x = torch.ones(20, requires_grad=True)
    result, mask = torch.native_dropout(x, 0.75, True)
    result.sum().backward()
    assert result.tolist() == x.grad.tolist() == (mask * 4.0).tolist()
    assert torch.Tag.nondeterministic_seeded in torch.ops.aten.native_dropout.default.tags


@pytest.mark.parametrize(
    "action",
    [
        lambda: torch.rand(2, dtype=torch.int64),
        lambda: torch.randint(5, 5, (2,)),
        lambda: torch.randint(300, (2,), dtype=torch.uint8),
        lambda: torch.randperm(-1),
        lambda: torch.randperm(300, dtype=torch.uint8),
        lambda: empty(2).uniform_(1, 0),
        lambda: empty(2).normal_(0, -1),
        lambda: empty(2).exponential_(0),
        lambda: empty(1).expand(2).uniform_(),
        lambda: torch.bernoulli(torch.tensor([math.nan])),
        lambda: torch.multinomial(torch.zeros(2), 1),
        lambda: torch.multinomial(torch.tensor([1, -1.0]), 1),
        lambda: torch.multinomial(torch.ones(2), 3),
        lambda: torch.poisson(-torch.ones(1)),
        lambda: torch.dropout(empty(2), 1.5, False),
    ],
)
def test_bad_arguments_raise(action):
    with pytest.raises(RuntimeError):
        action()


def test_a_few_gamma_values_are_pytorchs():
    torch.manual_seed(0)
    drawn = torch._standard_gamma(torch.tensor([0.2, 1, 5]))
    assert drawn.tolist() == pytest.approx([1.501464e-08, 0.1189837, 5.021774], rel=1e-5)
