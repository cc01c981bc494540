"""Probability distributions. Each loads on first use, as libraries import `constraints` alone."""

import sys as _sys
from types import ModuleType as _ModuleType

from opweave.core.lazy import lazy_getattr as _lazy_getattr

_MEMBERS = {
    "bernoulli": "Bernoulli",
    "beta": "Beta",
    "binomial": "Binomial",
    "categorical": "Categorical",
    "cauchy": "Cauchy",
    "chi2": "Chi2",
    "constraint_registry": "biject_to transform_to",
    "constraints": "",
    "dirichlet": "Dirichlet",
    "distribution": "Distribution",
    "exponential": "Exponential",
    "gamma": "Gamma",
    "geometric": "Geometric",
    "gumbel": "Gumbel",
    "half_cauchy": "HalfCauchy",
    "half_normal": "HalfNormal",
    "independent": "Independent",
    "inverse_gamma": "InverseGamma",
    "kl": "kl_divergence register_kl",
    "laplace": "Laplace",
    "log_normal": "LogNormal",
    "lowrank_multivariate_normal": "LowRankMultivariateNormal",
    "mixture_same_family": "MixtureSameFamily",
    "multinomial": "Multinomial",
    "multivariate_normal": "MultivariateNormal",
    "negative_binomial": "NegativeBinomial",
    "normal": "Normal",
    "one_hot_categorical": "OneHotCategorical OneHotCategoricalStraightThrough",
    "pareto": "Pareto",
    "poisson": "Poisson",
    "relaxed_bernoulli": "RelaxedBernoulli",
    "relaxed_categorical": "RelaxedOneHotCategorical",
    "studentT": "StudentT",
    "transformed_distribution": "TransformedDistribution",
    "transforms": """AbsTransform AffineTransform CatTransform ComposeTransform
        CorrCholeskyTransform CumulativeDistributionTransform ExpTransform IndependentTransform
        LowerCholeskyTransform PositiveDefiniteTransform PowerTransform ReshapeTransform
        SigmoidTransform SoftmaxTransform SoftplusTransform StackTransform StickBreakingTransform
        TanhTransform Transform identity_transform""",
    "uniform": "Uniform",
    "utils": "",
    "weibull": "Weibull",
    "wishart": "Wishart",
}
_HOMES = {name: f".{module}" for module, names in _MEMBERS.items() for name in names.split()}
__all__ = list(_HOMES)


__getattr__ = _lazy_getattr(__name__, _MEMBERS, _HOMES)


class _Package(_ModuleType):
    @property
    def __dict__(self) -> dict[str, object]:  # type: ignore[override]
        """Whoever lists the members, as `vars` and `dir` do, finds them all."""
        for name in _HOMES:
            getattr(self, name)
        return globals()


_sys.modules[__name__].__class__ = _Package
