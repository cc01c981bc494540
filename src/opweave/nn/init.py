"""Ways to fill a new parameter. Each writes in place, outside autograd, and returns the tensor."""

from __future__ import annotations

import math

import numpy as np

from opweave.autograd import no_grad
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.generator import Generator
from opweave.core.tensor import Tensor
from opweave.native.locks import using_blas
from opweave.operators.numpy_exchange import from_numpy

_UNIT_GAIN = (
    *("linear", "sigmoid", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
)
_GAINS = {**dict.fromkeys(_UNIT_GAIN, 1), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}

# Where the bounds keep this much of the mass, PyTorch's seeds give values that are drawn again.
_LEAST_MASS_TO_REDRAW = 0.3


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for a nonlinearity's effect on the standard deviation."""
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, int | float | None):
            raise ValueError(f"negative_slope {param} not a valid number")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"Unsupported nonlinearity {nonlinearity}")
    return _GAINS[nonlinearity]


def _require_dimensions(tensor: Tensor, least: int, most: float = math.inf) -> None:
    if not least <= tensor.ndim <= most:
        allowed = f"at least {least}" if most == math.inf else f"{least} to {most}"
        raise ValueError(f"expected a tensor of {allowed} dimensions, not {tensor.ndim}")


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    _require_dimensions(tensor, 2)
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _fill(tensor: Tensor, value: float) -> Tensor:
    with no_grad():
        return tensor.fill_(value)


def _uniform(tensor: Tensor, low: float, high: float, generator: Generator | None) -> Tensor:
    with no_grad():
        return tensor.uniform_(low, high, generator=generator)


def _normal(tensor: Tensor, mean: float, std: float, generator: Generator | None) -> Tensor:
    with no_grad():
        return tensor.normal_(mean, std, generator=generator)


@overridable
def constant_(tensor: Tensor, val: float) -> Tensor:
    return _fill(tensor, val)


def ones_(tensor: Tensor) -> Tensor:
    return _fill(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    return _fill(tensor, 0)


@overridable
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return _uniform(tensor, a, b, generator)


@overridable
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return _normal(tensor, mean, std, generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """A normal distribution restricted to `[a, b]`."""
    if tensor.is_meta:
        return tensor
    scale = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    if (high - low) / 2 > _LEAST_MASS_TO_REDRAW:
        with no_grad():
            drawn = tensor.normal_(mean, std, generator=generator)
            while (outside := (drawn < a) | (drawn > b)).any():
                again = aten.empty_like(tensor).normal_(mean, std, generator=generator)
                drawn.copy_(again.where(outside, drawn))
        return tensor
    # Quantiles are drawn in float64: in a narrow dtype they would round to the far tails.
    quantiles = aten.empty_like(tensor, dtype=dtypes.float64)
    _uniform(quantiles, low, high, generator)
    with no_grad():
        return tensor.copy_((quantiles.erfinv() * scale + mean).clamp(a, b))


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / (sum(_calculate_fan_in_and_fan_out(tensor)) or 1))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return _uniform(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    return _normal(tensor, 0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fan = _calculate_correct_fan(tensor, mode)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan or 1)


@overridable
def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance `gain**2 / fan`. `a` is the slope of a leaky ReLU."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return _uniform(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance `gain**2 / fan`. `a` is the slope of a leaky ReLU."""
    return _normal(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    _require_dimensions(tensor, 2, 2)
    _fill(_fill(tensor, 0).detach().diagonal(), 1)
    return tensor


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Weights with which a convolution passes on as many channels as it can."""
    _require_dimensions(tensor, 3, 5)
    if tensor.size(0) % groups:
        raise ValueError(f"dim 0 ({tensor.size(0)}) must be divisible by groups ({groups})")
    centres = _fill(tensor, 0).detach()[(..., *(size // 2 for size in tensor.shape[2:]))]
    _fill(centres.unflatten(0, (groups, -1)).diagonal(0, 1, 2), 1)
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """A random matrix with orthonormal rows or columns. Trailing dimensions count as one."""
    _require_dimensions(tensor, 2)
    if tensor.is_meta or not tensor.numel():
        return tensor
    noise = _normal(tensor.new_empty(tensor.shape).flatten(1), 0, 1, generator).double().numpy()
    wide = noise.shape[0] < noise.shape[1]
    with using_blas():
        basis, triangle = np.linalg.qr(noise.T if wide else noise)
    basis *= np.sign(triangle.diagonal()) * gain  # The signs make the distribution uniform.
    with no_grad():
        return tensor.copy_(from_numpy((basis.T if wide else basis).reshape(tensor.shape)))


def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Normal, with the fraction `sparsity` of each column set to zero."""
    _require_dimensions(tensor, 2, 2)
    _normal(tensor, 0, std, generator)
    order = _uniform(tensor.new_empty(tensor.shape), 0, 1, generator).argsort(0)
    with no_grad():
        return tensor.masked_fill_(order < math.ceil(sparsity * tensor.size(0)), 0)


# The spellings from before in-place functions ended with an underscore.
constant, dirac, eye, normal, uniform = constant_, dirac_, eye_, normal_, uniform_
kaiming_normal, kaiming_uniform = kaiming_normal_, kaiming_uniform_
xavier_normal, xavier_uniform = xavier_normal_, xavier_uniform_
orthogonal, sparse = orthogonal_, sparse_
