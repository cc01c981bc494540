"""Windows for spectral analysis. They are computed in double precision and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.operators.declare import composite
from opweave.operators.factories import OPTIONS

# From positions, which run from -1 at one end of a symmetric window to 1 at the other.
Profile = Callable[..., Tensor]
BLACKMAN = (0.42, 0.5, 0.08)


def sampled(
    profile: Profile, length: int, periodic: bool, dtype: dtypes.dtype | None, *options: Any
) -> Tensor:
    """A window. A periodic one is a symmetric one that is longer by one, less its last sample."""
    index = aten.arange.default.call((length, dtypes.float64, *options))
    span = length if periodic else length - 1
    values = profile((index * 2 - span) / span) if length > 1 else index + 1
    return values.to(dtype or dtypes.get_default_dtype())


def cosine_sum(position: Tensor, weights: Sequence[float]) -> Tensor:
    total = aten.zeros_like(position)
    for order, weight in enumerate(weights):
        total = total + weight * aten.cos(position * (order * math.pi))
    return total


def triangle(position: Tensor) -> Tensor:
    return 1 - position.abs()


def kaiser(position: Tensor, beta: float = 12.0) -> Tensor:
    return aten.i0(beta * (1 - position * position).sqrt()) / aten.i0(position.new_full((), beta))


def _hamming(position: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return cosine_sum(position, (alpha, beta))


def _declare(name: str, profile: Profile, **longer: str) -> None:
    """`longer` has the parameters of each overload that takes more than `periodic`."""
    overloads = {"": "", ".periodic": ", bool periodic"}
    overloads |= {f".{key}": f", bool periodic, {text}" for key, text in longer.items()}
    schemas = [
        f"{name}_window{overload}(int window_length{parameters}, *, {OPTIONS}) -> Tensor"
        for overload, parameters in overloads.items()
    ]

    @composite(*schemas)
    def window(window_length: int, *args: Any) -> Tensor:
        periodic, *parameters = args[:-4] or (True,)
        dtype, *options = args[-4:]
        if window_length < 0:
            raise RuntimeError(f"window_length must be 0 or more, not {window_length}")
        if dtype is not None and not dtype.is_floating_point:
            raise RuntimeError(f"expected a floating point dtype, not {dtype}")
        return sampled(lambda x: profile(x, *parameters), window_length, periodic, dtype, *options)


_declare("hann", lambda position: cosine_sum(position, (0.5, 0.5)))
_declare("blackman", lambda position: cosine_sum(position, BLACKMAN))
_declare("bartlett", triangle)
_declare("kaiser", kaiser, beta="float beta")
_declare(
    "hamming", _hamming, periodic_alpha="float alpha", periodic_alpha_beta="float alpha, float beta"
)
