"""The gamma and Dirichlet distributions, whose samples have gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.operators.creation import tensor
from opweave.operators.declare import Spec, composite, primitive
from opweave.operators.random import draws
from opweave.operators.random.draws import GENERATOR, SEEDED, Source
from opweave.operators.random.fills import check_kind

_SERIES_BELOW, _TERMS, _NODES = 2.0, 24, 48
# So few values are drawn one by one, which is slow but gives those of PyTorch's seeds. MixUp and
# its kin take theirs this way.
_FEW, _HUGE = 256, 1e9
_FOLDS = 40  # an integrand is followed until it has shrunk by a factor of e this many times


@primitive(f"_standard_gamma(Tensor self, {GENERATOR}) -> Tensor", tags=SEEDED)
def _standard_gamma(self: Tensor, generator: Source) -> Spec:
    check_kind(self, "f")
    return Spec(self._shape, self._dtype)


@_standard_gamma.kernel
def _(out: Spec, self: Array, generator: Source) -> Array:
    shapes = self.astype(np.float64)
    if shapes.size <= _FEW and ((shapes > 0) & (shapes < _HUGE)).all():
        drawn = np.reshape([draws.gamma(generator, x) for x in shapes.ravel().tolist()], out.shape)
    else:
        drawn = draws.numpy_sampler(generator).standard_gamma(np.where(shapes >= 0, shapes, np.nan))
    return np.maximum(drawn, finfo(out.dtype).tiny)


_standard_gamma.derivatives(
    self=lambda grad, self, result: grad * aten._standard_gamma_grad(self, result)
)


def _slope_by_series(shape: Tensor, x: Tensor) -> Any:
    shifted = shape + aten.arange(_TERMS, dtype=x.dtype, device=x.device)
    return ((x / shifted).cumprod(-1) * (aten.digamma(shifted + 1) - x.log())).sum(-1)


def _slope_by_quadrature(shape: Tensor, x: Tensor) -> Any:
    """Integrates over log(t / x), on the side of `x` where the integrand keeps one sign."""
    nodes, weights = (
        tensor(each, device=x.device) for each in np.polynomial.legendre.leggauss(_NODES)
    )
    excess = x.log() - aten.digamma(shape)
    reach = (2 * _FOLDS / x).sqrt() + (excess < 0) * (_FOLDS / x)
    reach = aten.minimum(reach, _FOLDS / (shape - x).abs()).copysign(excess)
    steps = reach * (nodes + 1) / 2
    integrand = (excess + steps) * (shape * steps - x * steps.expm1()).exp()
    return (integrand * (x * reach * weights / 2)).sum(-1)


@composite("_standard_gamma_grad(Tensor self, Tensor output) -> Tensor")
def _standard_gamma_grad(self: Tensor, output: Tensor) -> Any:
    """How a sample moves with the shape parameter if its quantile is held still."""
    shape, x = self.double().unsqueeze(-1), output.double().unsqueeze(-1)
    near = _slope_by_series(shape, x.clamp(max=_SERIES_BELOW))
    far = _slope_by_quadrature(shape, x.clamp(min=_SERIES_BELOW))
    return aten.where(output < _SERIES_BELOW, near, far).to(self._dtype)


@composite(f"_sample_dirichlet(Tensor self, {GENERATOR}) -> Tensor", tags=SEEDED)
def _sample_dirichlet(self: Tensor, generator: Source) -> Any:
    check_kind(self, "f")
    limits = finfo(self._dtype)
    parts = aten._standard_gamma(self.to(dtypes.float64), generator)
    shares = (parts / parts.sum(-1, keepdim=True)).to(self._dtype)
    return shares.clamp(limits.tiny, 1 - limits.eps / 2)
