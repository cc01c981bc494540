"""What the operators on `(samples, channels, *positions)` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare import Spec
from opweave.operators.declare.batching import Batch, BatchingRule


def spec_like(tensor: Tensor, shape: Sequence[int], dtype: dtypes.dtype | None = None) -> Spec:
    """A result that has its channels last in memory if the images or volumes of `tensor` do."""
    strides, given = None, tensor._strides
    if (
        given is not None
        and len(given) in (4, 5)
        and known(given[1] == 1)
        and not tensor.is_contiguous()
    ):
        steps = [shape[1]]
        for size in shape[:1:-1]:
            steps.append(steps[-1] * size)
        strides = (steps[-1], 1, *steps[-2::-1])
    return Spec(shape, dtype or tensor._dtype, strides)


def per_axis(name: str, values: Sequence[int], rank: int, least: int) -> tuple[int, ...]:
    """An option that is given once, or once for each of `rank` axes."""
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name} must be a single int or {rank} ints, not {list(values)}")
    if any(value < least for value in values):
        raise RuntimeError(f"{name} must be at least {least}, but got {list(values)}")
    return tuple(values) * (rank // len(values))


def check_planes(tensor: Tensor, rank: int) -> None:
    """`tensor` must be channels of `rank` dimensions, or a batch of those."""
    shape = tensor._shape
    if len(shape) - rank not in (1, 2) or any(size == 0 for size in shape[-rank - 1 :]):
        raise RuntimeError(
            f"expected a {rank + 1}D or {rank + 2}D input that is empty in no dimension but the "
            f"batch's, but got size {list(shape)}"
        )


def by_samples(input_size: int | None = None) -> BatchingRule:
    """For operators that treat each entry of the first dimension alike, in all their tensors.

    `input_size` is the position of an argument that holds the result's size.
    """

    def rule(batch: Batch, *args: Any) -> Any:
        if input_size is not None:
            count, *rest = args[input_size]
            args = (*args[:input_size], (batch.size * count, *rest), *args[input_size + 1 :])
        if not all(map(batch.rank, tensors_in(args))):
            return NotImplemented
        return batch.call(*map_tensors(lambda each: batch.leading(each).flatten(0, 1), args))

    return rule


def into_channels(batch: Batch, tensor: Tensor | None) -> Any:
    """An input, or a value for each channel, with the examples side by side as channels."""
    if tensor is None:
        return None
    tensor = batch.leading(tensor)
    return tensor.flatten() if tensor.ndim == 2 else tensor.transpose(0, 1).flatten(1, 2)


def out_of_channels(batch: Batch, tensor: Tensor) -> Tensor:
    dim = min(tensor.ndim - 1, 1)
    return tensor.unflatten(dim, (batch.size, tensor._shape[dim] // batch.size)).movedim(dim, 0)
