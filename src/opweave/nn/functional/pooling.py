"""Pooling and unpooling. Each function is written once, for any number of axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch import public
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor
from opweave.nn.functional.normalization import in_range

Sizes = int | Sequence[int]
Function = Callable[..., Any]


def _each(value: Any, rank: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * rank


def _named(name: str, function: Function) -> Function:
    function.__name__ = function.__qualname__ = name
    return overridable(function)


def _with_twin(name: str, make: Callable[[bool], Function]) -> tuple[Function, Function]:
    """A function that returns indices on request, and its twin that always does."""
    return _named(name, make(False)), _named(f"{name}_with_indices", make(True))


def _max_pool(rank: int) -> tuple[Function, Function]:
    name = f"max_pool{rank}d"

    def make(always: bool) -> Function:
        def pool(
            input: Tensor,
            kernel_size: Sizes,
            stride: Sizes | None = None,
            padding: Sizes = 0,
            dilation: Sizes = 1,
            ceil_mode: bool = False,
            return_indices: bool = False,
        ) -> Any:
            """The largest element of each window, and perhaps its position in its channel."""
            operator = getattr(aten, f"{name}_with_indices" if always or return_indices else name)
            stride = () if stride is None else stride
            return operator(input, kernel_size, stride, padding, dilation, ceil_mode)

        return pool

    return _with_twin(name, make)


def _output_size(input: Tensor, output_size: Any, rank: int) -> tuple[int, ...]:
    """`None` keeps the size of its axis."""
    sizes = _each(output_size, rank)
    if input.ndim <= len(sizes) and not isinstance(output_size, int):
        raise ValueError(f"output_size {output_size} needs more dimensions than {input.shape}")
    return tuple(
        input.size(axis) if size is None else size for axis, size in enumerate(sizes, -len(sizes))
    )


def _adaptive_max_pool(rank: int) -> tuple[Function, Function]:
    name = f"adaptive_max_pool{rank}d"

    def make(always: bool) -> Function:
        def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
            """The largest element of each of `output_size` windows that cover the input."""
            result = getattr(aten, name)(input, _output_size(input, output_size, rank))
            return result if always or return_indices else result[0]

        return pool

    return _with_twin(name, make)


def _adaptive_avg_pool(rank: int) -> Function:
    name = f"adaptive_avg_pool{rank}d"

    def pool(input: Tensor, output_size: Any) -> Any:
        """The mean of each of `output_size` windows that cover the input."""
        return getattr(aten, name)(input, _output_size(input, output_size, rank))

    return _named(name, pool)


def _fractional_max_pool(rank: int) -> tuple[Function, Function]:
    name = f"fractional_max_pool{rank}d"

    def make(always: bool) -> Function:
        def pool(
            input: Tensor,
            kernel_size: Sizes,
            output_size: Sizes | None = None,
            output_ratio: float | Sequence[float] | None = None,
            return_indices: bool = False,
            _random_samples: Tensor | None = None,
        ) -> Any:
            """The largest element of each of `output_size` windows, placed at random steps."""
            if output_size is None:
                ratios = _each(output_ratio, rank)
                if output_ratio is None or len(ratios) != rank:
                    raise ValueError(f"{name} needs output_size, or output_ratio for {rank} axes")
                output_size = [int(input.size(i) * ratio) for i, ratio in enumerate(ratios, -rank)]
            if _random_samples is None:
                planes = (1, *input.shape[:-rank])[-2:]
                _random_samples = aten.rand((*planes, rank), dtype=input.dtype, device=input.device)
            result = getattr(aten, name)(input, kernel_size, output_size, _random_samples)
            return result if always or return_indices else result[0]

        return pool

    return _with_twin(name, make)


def _lp_pool(rank: int) -> Function:
    def pool(
        input: Tensor,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> Any:
        """The `norm_type`-th root of the sum of such powers over each window."""
        if norm_type == 0:
            raise ValueError("norm_type must not be zero")
        window = (kernel_size, () if stride is None else stride, 0)
        if abs(norm_type) == inf:
            sign = 1 if norm_type > 0 else -1
            largest = getattr(aten, f"max_pool{rank}d")(input.abs() * sign, *window, 1, ceil_mode)
            return largest * sign
        mean = getattr(aten, f"avg_pool{rank}d")(in_range(input).pow(norm_type), *window, ceil_mode)
        total = mean * prod(_each(kernel_size, rank))
        # The root has no slope at zero; such windows pass no gradient on.
        roots = total.masked_fill(total == 0, 0).pow(1 / norm_type)
        return roots.half() if input.dtype is dtypes.float16 else roots

    return _named(f"lp_pool{rank}d", pool)


def _max_unpool(rank: int) -> Function:
    def unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Any:
        """Put each maximum back where `indices` says it came from, among zeros."""
        steps, margins = (
            _each(kernel_size if stride is None else stride, rank),
            _each(padding, rank),
        )
        axes = zip(input.shape[-rank:], _each(kernel_size, rank), steps, margins, strict=False)
        sizes = [(count - 1) * step + width - 2 * margin for count, width, step, margin in axes]
        if output_size is not None:
            if len(output_size) not in (rank, rank + 2):
                raise ValueError(f"output_size {output_size} needs {rank} or {rank + 2} elements")
            wanted = list(output_size)[-rank:]
            if any(abs(a - b) >= step for a, b, step in zip(wanted, sizes, steps, strict=False)):
                raise ValueError(f"output_size {wanted} must be less than a stride from {sizes}")
            sizes = wanted
        if any(size < 0 for size in sizes):
            raise ValueError(f"the output size must not be negative, but would be {sizes}")
        if rank == 1:
            rows = aten.max_unpool2d(input.unsqueeze(-2), indices.unsqueeze(-2), (1, *sizes))
            return rows.squeeze(-2)
        if rank == 2:
            return aten.max_unpool2d(input, indices, sizes)
        return aten.max_unpool3d(input, indices, sizes, steps, margins)

    return _named(f"max_unpool{rank}d", unpool)


_RANKS = (1, 2, 3)
avg_pool1d, avg_pool2d, avg_pool3d = (public.function(f"avg_pool{rank}d") for rank in _RANKS)
adaptive_avg_pool1d = public.function("adaptive_avg_pool1d")
adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = map(_lp_pool, _RANKS)
max_unpool1d, max_unpool2d, max_unpool3d = map(_max_unpool, _RANKS)
max_pool1d, max_pool1d_with_indices = _max_pool(1)
max_pool2d, max_pool2d_with_indices = _max_pool(2)
max_pool3d, max_pool3d_with_indices = _max_pool(3)
adaptive_max_pool1d, adaptive_max_pool1d_with_indices = _adaptive_max_pool(1)
adaptive_max_pool2d, adaptive_max_pool2d_with_indices = _adaptive_max_pool(2)
adaptive_max_pool3d, adaptive_max_pool3d_with_indices = _adaptive_max_pool(3)
fractional_max_pool2d, fractional_max_pool2d_with_indices = _fractional_max_pool(2)
fractional_max_pool3d, fractional_max_pool3d_with_indices = _fractional_max_pool(3)
