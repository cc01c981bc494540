"""`make_tensor`: random tensors of any dtype and layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opweave.core import devices, dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo, iinfo


def make_tensor(
    *shape: int | Sequence[int],
    dtype: dtypes.dtype,
    device: str | devices.device,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
    memory_format: devices.memory_format | None = None,
) -> Tensor:
    """A tensor drawn uniformly from `[low, high)`, as far as `dtype` reaches.

    The default range is -9 to 9. `exclude_zero` replaces zeros with the smallest positive value.
    """
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    if noncontiguous and memory_format is not None:
        raise ValueError(f"noncontiguous=True and memory_format={memory_format} exclude each other")
    is_inexact = dtype.kind in "fc"
    if requires_grad and not is_inexact:
        raise ValueError(f"requires_grad=True needs a floating point or complex dtype, not {dtype}")
    if any(bound is not None and math.isnan(bound) for bound in (low, high)):
        raise ValueError(f"low and high cannot be NaN, but they are {low} and {high}")
    if is_inexact:
        info = finfo(dtype)
        low, high = _within(low, high, 9, info.min, info.max)
        parts = (*sizes, 2) if dtype.is_complex else sizes
        share = aten.rand(parts, dtype=dtypes.float64, device=device)
        result: Tensor = (share * high + (1 - share) * low).to(dtype.to_real())
        if low < high:  # rounding may have reached the open end
            result = result.masked_fill(result.double() >= high, low)
        result = aten.view_as_complex(result).clone() if dtype.is_complex else result
    else:
        least, most = (0, 1) if dtype is dtypes.bool else (iinfo(dtype).min, iinfo(dtype).max)
        low, high = _within(low, high, 10, least, min(most + 1, 2**63 - 1))
        result = aten.randint(math.ceil(low), math.ceil(high), sizes, device=device).to(dtype)
    if exclude_zero:
        result = result.masked_fill(result == 0, finfo(dtype).tiny if is_inexact else 1)
    if noncontiguous and result.numel() > 1:
        result = aten.stack([result, result], -1)[..., 0].detach()
    elif memory_format is not None:
        result = result.clone(memory_format=memory_format)
    return result.requires_grad_(requires_grad)


def _within(
    low: float | None, high: float | None, default_high: int, least: float, most: float
) -> tuple[float, float]:
    low, high = -9 if low is None else low, default_high if high is None else high
    if low > high or high < least or low > most:
        raise ValueError(f"[{low}, {high}) holds no value between {least} and {most}")
    return max(low, least), min(high, most)
