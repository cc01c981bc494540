"""The Kullback-Leibler divergence between two distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.distributions.bernoulli import Bernoulli
from opweave.distributions.beta import Beta
from opweave.distributions.binomial import Binomial
from opweave.distributions.categorical import Categorical
from opweave.distributions.cauchy import Cauchy
from opweave.distributions.dirichlet import Dirichlet
from opweave.distributions.distribution import Distribution
from opweave.distributions.exponential import Exponential
from opweave.distributions.families import Trials, Weighted
from opweave.distributions.gamma import Gamma
from opweave.distributions.geometric import Geometric
from opweave.distributions.gumbel import Gumbel
from opweave.distributions.independent import Independent
from opweave.distributions.laplace import Laplace
from opweave.distributions.multivariate_normal import MultivariateNormal
from opweave.distributions.normal import Normal
from opweave.distributions.one_hot_categorical import OneHotCategorical
from opweave.distributions.poisson import Poisson
from opweave.distributions.transformed_distribution import TransformedDistribution
from opweave.distributions.uniform import Uniform
from opweave.distributions.utils import (
    EULER,
    log_beta,
    sum_last,
)

Rule = Callable[[Any, Any], Tensor]
_rules: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Rule], Rule]:
    """Decorates the function that gives `kl_divergence` for two classes and their subclasses."""
    for kind in (type_p, type_q):
        if not isinstance(kind, type):
            raise TypeError(f"expected a class, not {kind!r}")

    def register(rule: Rule) -> Rule:
        _rules[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean under `p` of `log(p / q)`, by the rule that fits `p` best, and then `q`."""
    for first in type(p).__mro__:
        for second in type(q).__mro__:
            if rule := _rules.get((first, second)):
                return rule(p, q)
    raise NotImplementedError(
        f"no KL divergence is known of {type(p).__name__} from {type(q).__name__}"
    )


def _outcome_term(p_chance: Tensor, q_chance: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's part. Logits that come from `probs` are finite even if it is impossible."""
    return p_chance * log_ratio.where(q_chance != 0, math.inf).where(p_chance != 0, 0)


@register_kl(Bernoulli, Bernoulli)
def _one_trial(p: Trials, q: Trials) -> Tensor:
    def term(sign: int) -> Tensor:
        p_chance, q_chance = [
            (sign * each.logits).sigmoid()
            if each._param is vars(each).get("logits")
            else each.probs
            if sign > 0
            else 1 - each.probs
            for each in (p, q)
        ]
        ratio = aten.log_sigmoid(sign * p.logits) - aten.log_sigmoid(sign * q.logits)
        return _outcome_term(p_chance, q_chance, ratio)

    return term(1) + term(-1)


@register_kl(Binomial, Binomial)
def _(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise NotImplementedError("no KL divergence is known from a Binomial of more trials")
    return (p.total_count * _one_trial(p, q)).where(p.total_count == q.total_count, math.inf)


@register_kl(Geometric, Geometric)
def _(p: Geometric, q: Geometric) -> Tensor:
    return _one_trial(p, q) / p.probs


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _(p: Weighted, q: Weighted) -> Tensor:
    return _outcome_term(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Poisson, Poisson)
def _(p: Poisson, q: Poisson) -> Tensor:
    return p.rate.xlogy(p.rate) - p.rate.xlogy(q.rate) + q.rate - p.rate


@register_kl(Normal, Normal)
@register_kl(Beta, Normal)
@register_kl(Exponential, Normal)
@register_kl(Gamma, Normal)
@register_kl(Gumbel, Normal)
@register_kl(Laplace, Normal)
@register_kl(Uniform, Normal)
def _(p: Distribution, q: Normal) -> Tensor:
    misfit = (p.stddev / q.scale).square() + ((p.mean - q.loc) / q.scale).square()
    return (misfit - 1) / 2 + (q.entropy() - p.entropy())


@register_kl(Exponential, Exponential)
@register_kl(Beta, Exponential)
@register_kl(Gamma, Exponential)
def _(p: Distribution, q: Exponential) -> Tensor:
    return q.rate * p.mean - q.rate.log() - p.entropy()


def _from_gamma(p: Distribution, mean_log: Tensor, q: Gamma) -> Tensor:
    shape = q.concentration
    mean_log_q = shape * q.rate.log() + (shape - 1) * mean_log - q.rate * p.mean - shape.lgamma()
    return -p.entropy() - mean_log_q


register_kl(Gamma, Gamma)(lambda p, q: _from_gamma(p, p.concentration.digamma() - p.rate.log(), q))
register_kl(Exponential, Gamma)(lambda p, q: _from_gamma(p, -EULER - p.rate.log(), q))
register_kl(Beta, Gamma)(lambda p, q: _from_gamma(p, p._dirichlet._mean_log[..., 0], q))
register_kl(Beta, Beta)(lambda p, q: kl_divergence(p._dirichlet, q._dirichlet))


@register_kl(Dirichlet, Dirichlet)
def _(p: Dirichlet, q: Dirichlet) -> Tensor:
    tilt = ((p.concentration - q.concentration) * p._mean_log).sum(-1)
    return tilt + log_beta(q.concentration) - log_beta(p.concentration)


@register_kl(Uniform, Uniform)
@register_kl(Beta, Uniform)
def _(p: Distribution, q: Uniform) -> Tensor:
    is_covered = (q.low <= p.support.lower_bound) & (q.high >= p.support.upper_bound)
    return (q.entropy() - p.entropy()).where(is_covered, math.inf)


def _from_laplace(p: Distribution, mean_distance: Tensor, q: Laplace) -> Tensor:
    return mean_distance / q.scale + (2 * q.scale).log() - p.entropy()


@register_kl(Laplace, Laplace)
def _(p: Laplace, q: Laplace) -> Tensor:
    gap = (p.loc - q.loc).abs()
    return _from_laplace(p, gap + p.scale * (-gap / p.scale).exp(), q)


@register_kl(Normal, Laplace)
def _(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / p.scale
    distance = 2 * p._standard_log_prob(z).exp() + z * (z * math.sqrt(0.5)).erf()
    return _from_laplace(p, p.scale * distance, q)


@register_kl(Cauchy, Cauchy)
def _(p: Cauchy, q: Cauchy) -> Tensor:
    gap = (p.scale - q.scale).square() + (p.loc - q.loc).square()
    return (gap / (4 * p.scale * q.scale)).log1p()


@register_kl(Gumbel, Gumbel)
def _(p: Gumbel, q: Gumbel) -> Tensor:
    mean_exponential = ((q.loc - p.loc) / q.scale + (1 + p.scale / q.scale).lgamma()).exp()
    return (p.mean - q.loc) / q.scale + mean_exponential + q.scale.log() - p.entropy()


def _check_same_events(p: Distribution, q: Distribution, error: type[Exception]) -> None:
    if p.event_shape != q.event_shape:
        raise error(f"events of {p.event_shape} and of {q.event_shape} can't be compared")


@register_kl(MultivariateNormal, MultivariateNormal)
def _(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    _check_same_events(p, q, ValueError)
    relative = aten.linalg_solve_triangular(
        q._unbroadcasted_scale_tril, p._unbroadcasted_scale_tril, upper=False
    )
    misfit = relative.square().sum((-2, -1)) + q._squared_distance(p.loc - q.loc)
    return (misfit - p.event_shape[0]) / 2 + q._log_normalizer - p._log_normalizer


@register_kl(Independent, Independent)
def _(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("the two distributions join different numbers of dimensions")
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    _check_same_events(p, q, NotImplementedError)
    if p.transforms != q.transforms:
        raise NotImplementedError("no KL divergence is known where the transforms differ")
    return kl_divergence(p.base_dist, q.base_dist)
