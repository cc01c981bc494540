"""Each formula is checked against another route to the same number, mostly through samples."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import opweave
from opweave import distributions as D
from opweave.distributions import constraints

COUNT = 4000


def t(*values):
    return opweave.tensor(values, dtype=opweave.float64)


def covariance():
    return t([2, 0.3], [0.3, 1])


CASES = {
    "normal": lambda s: D.Normal(t(0, 1) + s, t(1, 2)),
    "log_normal": lambda s: D.LogNormal(t(0, 1) + s, 0.3),
    "uniform": lambda s: D.Uniform(t(0, 1) - s, 3),
    "laplace": lambda s: D.Laplace(t(0, 1) + s, 2 - s),
    "gumbel": lambda s: D.Gumbel(t(0, 1) + s, 2 + s),
    "student": lambda s: D.StudentT(t(9, 12), s, 2),
    "half_normal": lambda s: D.HalfNormal(t(1, 2) + s),
    "exponential": lambda s: D.Exponential(t(1, 2) + s),
    "gamma": lambda s: D.Gamma(t(0.8, 3) + s, 2),
    "chi2": lambda s: D.Chi2(t(2, 5) + s),
    "beta": lambda s: D.Beta(t(0.8, 3) + s, 2),
    "dirichlet": lambda s: D.Dirichlet(t([1, 2, 3], [4, 1, 1]) + s),
    "bernoulli": lambda s: D.Bernoulli(logits=t(-1, 2) + s),
    "binomial": lambda s: D.Binomial(7, t(0.2, 0.4) + s),
    "negative_binomial": lambda s: D.NegativeBinomial(3, t(0.2, 0.4) + s),
    "geometric": lambda s: D.Geometric(t(0.3, 0.4) + s),
    "poisson": lambda s: D.Poisson(t(1, 6) + s),
    "one_hot": lambda s: D.OneHotCategorical(t([1, 2, 3], [4, 1, 1]) + s),
    "multinomial": lambda s: D.Multinomial(4, t([1, 2, 3], [4, 1, 1]) + s),
    "covariance": lambda s: D.MultivariateNormal(t([0, 1], [2, 3]) + s, covariance() + s),
    "precision": lambda s: D.MultivariateNormal(t([0, 1], [2, 3]), None, covariance() + s),
    "wishart": lambda s: D.Wishart(t(4, 7) + s, covariance() + s),
    "weibull": lambda s: D.Weibull(t(1, 2) + s, t(0.9, 3)),
    "pareto": lambda s: D.Pareto(t(1, 2), 9 + s),
    "inverse_gamma": lambda s: D.InverseGamma(t(9, 12), 2 + s),
    "low_rank": lambda s: D.LowRankMultivariateNormal(t([0, 1], [2, 3]), t([1], [2]) + s, t(1, 2)),
    "independent": lambda s: D.Independent(D.Normal(t([0, 1], [2, 3]) + s, 1), 1),
    "mixture": lambda s: D.MixtureSameFamily(
        D.Categorical(t(1, 3)), D.Normal(t([0, 1], [2, 5]) + s, 1)
    ),
}
WITHOUT_MOMENTS = {
    "cauchy": lambda s: D.Cauchy(t(0, 1) + s, 2 + s),
    "half_cauchy": lambda s: D.HalfCauchy(t(1, 2) + s),
    "categorical": lambda s: D.Categorical(t([1, 2, 3], [4, 1, 1]) + s),
    "relaxed": lambda s: D.RelaxedBernoulli(2.0, t(0.2, 0.4) + s),
    "relaxed_one_hot": lambda s: D.RelaxedOneHotCategorical(2.0, t([1, 2], [4, 1]) + s),
    "falling": lambda s: D.TransformedDistribution(
        D.Normal(t(0)[0] + s, 1), [D.TanhTransform(), D.AffineTransform(t(1, 2), -2)]
    ),
}
ALL = CASES | WITHOUT_MOMENTS
WITHOUT_ENTROPY = {
    "negative_binomial",
    "poisson",
    "mixture",
    "relaxed",
    "relaxed_one_hot",
    "falling",
}
WITHOUT_KL = {
    *("wishart", "weibull", "pareto", "low_rank"),
    "student",
    "negative_binomial",
    "multinomial",
    "mixture",
    "relaxed",
    "relaxed_one_hot",
}
INVERTIBLE = "normal log_normal uniform laplace gumbel half_normal exponential cauchy falling"
INVERTIBLE += " weibull pareto"


@pytest.fixture(autouse=True)
def seeded():
    opweave.manual_seed(0)


def assert_mean(draws, expected):
    draws = draws.detach().numpy()
    assert draws.shape[1:] == expected.shape
    error = np.abs(draws.mean(0) - expected.detach().numpy())
    assert (error <= 4.5 * draws.std(0) / math.sqrt(len(draws)) + 1e-9).all()


@pytest.mark.parametrize("name", CASES)
def test_samples_have_the_stated_moments(name):
    each = CASES[name](0)
    draws = each.sample((COUNT,))
    assert_mean(draws, each.mean)
    assert_mean((draws - each.mean) ** 2, each.variance)


@pytest.mark.parametrize("name", sorted(ALL.keys() - WITHOUT_ENTROPY))
def test_entropy_is_the_mean_surprise(name):
    each = ALL[name](0)
    assert_mean(-each.log_prob(each.sample((COUNT,))), each.entropy())


@pytest.mark.parametrize("name", sorted(ALL.keys() - {"uniform"}))
def test_densities_are_normalised_alike(name):
    p, q = ALL[name](0), ALL[name](0.05)
    draws = p.sample((COUNT,))
    assert_mean((q.log_prob(draws) - p.log_prob(draws)).exp(), t(1, 1))


PAIRS = [(name, name) for name in sorted(ALL.keys() - WITHOUT_KL)] + [
    *[(name, "normal") for name in ("beta", "exponential", "gamma", "gumbel", "laplace")],
    *[("beta", "gamma"), ("exponential", "gamma"), ("gamma", "exponential"), ("normal", "laplace")],
]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_kl_is_the_mean_log_ratio(first, second):
    p, q = ALL[first](0), ALL[second](0.4)
    draws = p.sample((COUNT,))
    assert_mean(p.log_prob(draws) - q.log_prob(draws), D.kl_divergence(p, q))


@pytest.mark.parametrize("name", INVERTIBLE.split())
def test_cdf_inverts_icdf_and_has_the_density_as_slope(name):
    each, shares = ALL[name](0), t([0.1, 0.5], [0.7, 0.9])
    points = each.icdf(shares).requires_grad_()
    np.testing.assert_allclose(each.cdf(points).detach(), shares)
    (slope,) = opweave.autograd.grad(each.cdf(points).sum(), points)
    np.testing.assert_allclose(slope, each.log_prob(points).exp().detach())


@pytest.mark.parametrize("name", ALL)
def test_expanding_and_pickling_keep_the_distribution(name):
    each = ALL[name](0)
    wider = pickle.loads(pickle.dumps(each.expand((3, 2))))
    draws = wider.sample((4,))
    assert type(wider) is type(each)
    assert draws.shape == (4, 3, 2, *each.event_shape)
    np.testing.assert_allclose(wider.log_prob(draws), each.log_prob(draws))


@pytest.mark.parametrize("name", ["normal", "gamma", "beta", "dirichlet", "covariance"])
def test_rsample_has_the_gradient_of_the_mean(name):
    shift = t(0.0).requires_grad_()
    each = CASES[name](shift)
    (exact,) = opweave.autograd.grad(each.mean.flatten()[0], shift, retain_graph=True)
    (drawn,) = opweave.autograd.grad(each.rsample((COUNT,)).mean(0).flatten()[0], shift)
    np.testing.assert_allclose(drawn, exact, rtol=0.1)
    assert not each.sample().requires_grad


def test_impossible_outcomes():
    masked = D.Categorical(logits=t(0, -math.inf, 0))
    assert masked.entropy().item() == pytest.approx(math.log(2))
    assert D.kl_divergence(D.Categorical(t(1, 1, 1)), masked) == math.inf
    assert D.kl_divergence(D.Bernoulli(0.5), D.Bernoulli(0.0)) == math.inf
    assert D.Bernoulli(logits=math.inf).log_prob(t(1, 0)).tolist() == [0, -math.inf]


@pytest.mark.parametrize(
    "call",
    [
        lambda: D.Normal(0, -1),
        lambda: D.Normal("0", 1),
        lambda: D.LogNormal(math.nan, 1),
        lambda: D.Uniform(2, 1),
        lambda: D.Bernoulli(0.5, 0.5),
        lambda: D.Geometric(0.0),
        lambda: D.Categorical(t(-1, 2)),
        lambda: D.MultivariateNormal(t(0, 0), t([1, 2], [2, 1])),
        lambda: D.Poisson(1.0).log_prob(t(0.5)),
        lambda: D.Normal(t(0, 0), 1).log_prob(t(0, 0, 0)),
        lambda: D.Normal(0, 1).log_prob(0.5),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(ValueError):
        call()


def test_validation_can_be_turned_off():
    assert D.Uniform(0, 1, validate_args=False).log_prob(t(2)) == -math.inf


def test_a_subclass_with_state_of_its_own_expands_itself():
    class Shifted(D.Normal):
        def __init__(self, shift):
            super().__init__(shift, 1)

    with pytest.raises(NotImplementedError, match="expand"):
        Shifted(1).expand((2,))
    D.register_kl(Shifted, D.Normal)(lambda p, q: p.loc)
    assert D.kl_divergence(Shifted(3), Shifted(3)) == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: constraints.positive,
        lambda: constraints.less_than(2.0),
        lambda: constraints.interval(t(-1, 0, 1), 3.0),
        lambda: constraints.simplex,
        lambda: constraints.independent(constraints.unit_interval, 1),
    ],
)
def test_bijections_reach_their_set_with_the_stated_jacobian(make):
    constraint, x = make(), t(0.3, -1, 2)
    transform = D.biject_to(constraint)
    y = transform(x)
    assert constraint.check(y).all()
    np.testing.assert_allclose(transform.inv(y), x)
    jacobian = opweave.func.jacrev(transform)(x).numpy()[:3]
    stated = transform.log_abs_det_jacobian(x, y).sum().item()
    assert stated == pytest.approx(np.linalg.slogdet(jacobian)[1])


def test_transform_to_makes_matrices():
    for constraint in (constraints.lower_cholesky, constraints.positive_definite):
        assert constraint.check(D.transform_to(constraint)(t([1, 2], [-3, -1])))


def test_a_cache_inverts_what_rounding_lost():
    squash, x = D.TanhTransform(cache_size=1), t(50.0)
    assert squash.inv(squash(x)) is x


def test_constraints_load_alone():
    code = "import sys, opweave.distributions.constraints; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "opweave.distributions.distribution" not in loaded


def test_listing_the_package_finds_every_member():
    code = "import opweave.distributions as d; assert {*d.__all__} <= vars(d).keys() & {*dir(d)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_modules_list_their_public_names():
    assert {*D.transforms.__all__} <= {*D.__all__}
    sets = {name for name, each in vars(constraints).items() if hasattr(each, "check")}
    assert {name for name in sets if name[0] != "_"} == {*constraints.__all__} - {"is_dependent"}


def test_a_divergence_may_be_registered_for_any_class():
    class Point: ...

    D.register_kl(D.Independent[D.Normal].__origin__, Point)(lambda p, q: t(7.0))
    assert D.kl_divergence(D.Independent(D.Normal(t(0, 1), 1), 1), Point()).item() == 7
    with pytest.raises(TypeError, match="class"):
        D.register_kl(D.Normal, 3)


@pytest.mark.parametrize(
    ("constraint", "shape", "batch"),
    [
        (constraints.corr_cholesky, (2, 6), (2,)),
        (
            constraints.cat([constraints.positive, constraints.unit_interval], -1, [1, 2]),
            (2, 3),
            (2, 3),
        ),
        (
            constraints.cat([constraints.real_vector, constraints.positive], -1, [2, 1]),
            (2, 3),
            (2,),
        ),
        (constraints.cat([constraints.real_vector, constraints.positive], -2), (2, 3), (2,)),
        (constraints.stack([constraints.positive, constraints.less_than(1)], 0), (2, 3), (2, 3)),
        (constraints.stack([constraints.real_vector, constraints.positive], -2), (2, 3), (2,)),
        (constraints.stack([constraints.real_vector, constraints.positive], -1), (3, 2), ()),
    ],
)
def test_compound_bijections_invert_and_know_their_jacobians(constraint, shape, batch):
    x, transform = opweave.randn(shape, dtype=opweave.float64), D.biject_to(constraint)
    y = transform(x)
    assert y.shape == transform.forward_shape(shape) and transform.inverse_shape(y.shape) == shape
    assert constraint.check(y).shape == batch and constraint.check(y).all()
    assert not constraint.check(-y).all()
    np.testing.assert_allclose(transform.inv(y), x)
    free = (lambda m: D.utils.tril_matrix_to_vec(m, -1)) if y.shape != shape else (lambda m: m)
    jacobian = opweave.func.jacrev(lambda x: free(transform(x)))(x).reshape(x.numel(), -1)
    stated = transform.log_abs_det_jacobian(x, y)
    assert stated.shape == batch
    assert stated.sum().item() == pytest.approx(np.linalg.slogdet(jacobian.numpy())[1])


@pytest.mark.parametrize("diag", range(-3, 4))
def test_triangles_go_to_vectors_and_back(diag):
    matrices = opweave.arange(32.0).view(2, 4, 4)
    vectors = D.utils.tril_matrix_to_vec(matrices, diag)
    assert D.utils.vec_to_tril_matrix(vectors, diag).equal(matrices.tril(diag))
