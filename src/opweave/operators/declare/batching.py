"""What a batching rule gets, and the rules that many operators share.

A rule carries out an operator for a whole `vmap` at once. It gets a `Batch` and the arguments, in
which each mapped tensor has the batch as an extra first dimension, and so must each result.
`NotImplemented` leaves the call to a loop over the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.core import devices, dtypes
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape
from opweave.core.state import state
from opweave.core.tensor import Tensor

BatchingRule = Callable[..., Any]


class Batch:
    """One call under `vmap`. Its arguments have passed the operator's checks."""

    def __init__(
        self, op: OpOverload, size: int, mapped: list[Tensor], example: Sequence[Any]
    ) -> None:
        self.op, self.size, self._mapped = op, size, mapped
        # The arguments as one example has them. Only their sizes, strides and dtypes may be read.
        self.example = example
        # The shape of each result for one example, where the operator has a shape rule.
        self.shapes: list[Shape | None] = op.declaration.result_shapes(op, example)

    def maps(self, value: Any) -> bool:
        return any(value is each for each in self._mapped)

    def rank(self, tensor: Tensor) -> int:
        """The number of dimensions of one example."""
        return tensor.ndim - self.maps(tensor)

    def leading(self, tensor: Tensor) -> Tensor:
        """`tensor` with the batch dimension, repeated without a copy if it is not mapped."""
        return tensor if self.maps(tensor) else tensor.expand((self.size, *tensor._shape))

    def aligned(self, tensor: Tensor, rank: int) -> Tensor:
        """`tensor`, ready to broadcast against examples of `rank` dimensions."""
        missing = rank - self.rank(tensor)
        if not (self.maps(tensor) and missing):
            return tensor
        return tensor.view((self.size, *(1,) * missing, *tensor._shape[1:]))

    def converted(self, tensor: Tensor, element: dtypes.dtype) -> Tensor:
        result = tensor.to(element)
        if self.maps(tensor):
            self._mapped.append(result)
        return result

    def shaped(self, result: Tensor, index: int = 0) -> Tensor:
        """A result with the right elements, in the shape that it must have."""
        if (shape := self.shapes[index]) is None or result._shape[1:] == shape:
            return result
        return result.reshape((self.size, *shape))

    def call(self, *args: Any) -> Any:
        """The operator on other arguments, with its results `shaped`."""
        result = self.op.call(args)
        if not self.shapes or self.op.written:
            return result
        if isinstance(result, Tensor):
            return self.shaped(result)
        return type(result)(x if x is None else self.shaped(x, i) for i, x in enumerate(result))


def mapped_like(tensor: Tensor, others: Sequence[Any]) -> Tensor:
    """`tensor`, mapped by each `vmap` that maps any of `others`, so that they fit in its copy."""
    for other in tensors_in(others) if state.interpreters else ():
        tensor = aten.where(other.new_ones((), dtype=dtypes.bool), tensor, tensor)
    return tensor


def along(*names: str, shared: Sequence[str] = ()) -> BatchingRule:
    """For an operator that treats leading dimensions alike.

    `names` are the arguments that name dimensions. `shared` are tensors, such as weights, that
    have no such leading dimensions: if one of those is mapped, the rule declines.
    """

    def rule(batch: Batch, *args: Any) -> Any:
        rank = batch.rank(tensors_in(args)[0])
        if names and not shared and any(batch.rank(each) == 0 for each in tensors_in(args)):
            rank = 0  # some operators treat such a tensor as if it had one dimension
        values = []
        for parameter, value in zip(batch.op._schema.arguments, args, strict=True):
            if value is devices.channels_last or value is devices.channels_last_3d:
                return NotImplemented
            if parameter.name in shared:
                if any(map(batch.maps, tensors_in([value]))):
                    return NotImplemented
            elif parameter.name not in names:
                value = map_tensors(batch.leading, value)
            elif rank == 0 or (value is None and not parameter.type.is_list_like()):
                return NotImplemented
            elif parameter.type.is_list_like():
                everything = value is None or (not value and Tag.reduction in batch.op.tags)
                value = tuple(dim + (dim >= 0) for dim in (range(rank) if everything else value))
            else:
                value += value >= 0
            values.append(value)
        return batch.call(*values)

    return rule


def broadcasting(batch: Batch, *args: Any) -> Any:
    """For an operator whose tensors broadcast against each other."""
    rank = max(map(batch.rank, tensors_in(args)))
    return batch.call(*map_tensors(lambda tensor: batch.aligned(tensor, rank), args))


def reshaping(batch: Batch, self: Tensor, *args: Any) -> Tensor:
    """For a view that keeps the order of the elements."""
    return self.view((batch.size, *(batch.shapes[0] or ())))
