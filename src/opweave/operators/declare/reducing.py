"""The reduction family: operators that combine the elements along some dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, Unpack

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape
from opweave.core.keys import Key
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor, adopt
from opweave.operators.declare.batching import Batch
from opweave.operators.declare.declaration import Declaration, Options, Rule
from opweave.operators.declare.spec import Spec, quiet_context

# A schema's `dim`. Both `None` and an empty list stand for every dimension.
Dims = Shape | int | None
_REMEMBERED_CALLS = 256


def reduced_dims(dim: Dims, ndim: int) -> Shape:
    """The dimensions that `dim` names, counted from the front and in rising order."""
    if dim is None or dim == ():
        return tuple(range(ndim))
    return tuple(sorted(geometry.wrap_dims(dim if isinstance(dim, tuple) else (dim,), ndim))[:ndim])


def reduced_shape(shape: Shape, dim: Dims, keepdim: bool) -> Shape:
    dims = reduced_dims(dim, len(shape))
    return tuple([1 if i in dims else n for i, n in enumerate(shape) if keepdim or i not in dims])


def reduced_count(shape: Shape, dim: Dims) -> int:
    """How many elements go into each element of the result."""
    return prod([shape[each] for each in reduced_dims(dim, len(shape))])


def with_kept_dims(result: Tensor, shape: Shape, dim: Dims) -> Tensor:
    """A reduction's result, or its gradient, as `keepdim=True` gives it for an input of `shape`."""
    return result if result.ndim == len(shape) else result.reshape(reduced_shape(shape, dim, True))


def shared_among_ties(grad: Tensor, self: Tensor, result: Tensor, dim: Dims) -> Tensor:
    """`grad` divided evenly among the elements that equal the `result` chosen from them."""
    chosen = with_kept_dims(result, self._shape, dim)
    ties = (self == chosen) | ((self != self) & (chosen != chosen))
    return (with_kept_dims(grad, self._shape, dim) / ties.sum(dim, True)).where(ties, 0)


def sent_to_indices(grad: Tensor, self_shape: Shape, dim: int, result1: Tensor) -> Tensor:
    """The gradient of values that were taken along `dim` from the indices `result1`."""
    if not self_shape:
        return grad
    indices, grad = (with_kept_dims(each, self_shape, dim) for each in (result1, grad))
    return grad.new_zeros(self_shape).scatter_add(dim, indices, grad)


def check_not_empty(shape: Shape, dim: Dims, whole: type[Exception] = RuntimeError) -> None:
    """Refuse to choose among no elements. `whole` is the error when no dimension was named."""
    for each in reduced_dims(dim, len(shape)):
        if known(shape[each] == 0):
            error = whole if dim is None or dim == () else IndexError
            raise error(f"can't reduce dimension {each} of size {list(shape)}: it has no elements")


def check_kind(element: dtypes.dtype, kinds: str, error: type[Exception] = RuntimeError) -> None:
    """Refuse a dtype whose kind is none of `kinds`, which are letters of "buifc"."""
    if element.kind not in kinds:
        names = {"b": "bool", "i": "integer", "f": "floating point", "c": "complex"}
        listed = " or ".join(name for kind, name in names.items() if kind in kinds)
        raise error(f"expected a dtype that is {listed}, not {element}")


class ReductionOptions(Options, total=False):
    # For an operator that has no result for no elements, the error when no dimension was named.
    empty: type[Exception]


class Reduction(Declaration):
    """An operator on `self` whose schema has `dim` and `keepdim`.

    Its rule gets the dtype of `self` and the remaining arguments, and returns the result's dtype.
    """

    def __init__(
        self, schemas: Sequence[str], rule: Kernel, **options: Unpack[ReductionOptions]
    ) -> None:
        self.rule = rule
        self.empty = options.pop("empty", None)
        options["tags"] = (Tag.reduction, *options.get("tags", ()))
        super().__init__(schemas, **options)  # type: ignore[misc]
        self.batching(self._batched)

    def _batched(self, batch: Batch, source: Tensor, *args: Any) -> Any:
        names = [each.name for each in batch.op._schema.arguments[1:]]
        named = dict(zip(names, args, strict=True))
        shape, dim = source._shape[1:], named["dim"]
        batch.shapes = [reduced_shape(shape, dim, named["keepdim"])]
        dims = tuple(each + 1 for each in reduced_dims(dim, len(shape)))
        if dim is None or not shape:
            source, dims = source.reshape(batch.size, prod(shape)), (1,)
        takes_list = batch.op._schema.arguments[1 + names.index("dim")].type.is_list_like()
        return batch.call(source, *(named | {"dim": dims if takes_list else dims[0]}).values())

    def kernel(self, function: Rule) -> Rule:
        """Declare the CPU kernel.

        It gets the array, the sorted dimensions, the result's dtype and the remaining arguments.
        It returns new memory, with or without the reduced dimensions, of any dtype.
        """
        self.compute = function
        return function

    def install(self, op: OpOverload) -> None:
        names = [each.name for each in op._schema.arguments[1:]]
        compute = self.compute

        def describe(shape: Shape, element: dtypes.dtype, *args: Any) -> tuple[Any, ...]:
            named = dict(zip(names, args, strict=True))
            dim, keepdim = named.pop("dim"), named.pop("keepdim")
            result = self.rule(element, *named.values())
            if self.empty is not None:
                check_not_empty(shape, dim, self.empty)
            rest = (reduced_dims(dim, len(shape)), result, *named.values())
            return reduced_shape(shape, dim, keepdim), result, rest

        remembered = lru_cache(_REMEMBERED_CALLS)(describe)

        def on_cpu(source: Tensor, *args: Any) -> Any:
            shape, element, rest = remembered(source._shape, source._dtype, *args)
            result = np.asarray(quiet_context().run(compute, source._array, *rest))
            if result.dtype is element.numpy and result.flags.c_contiguous:
                return adopt(
                    result if result.shape == shape else result.reshape(shape), shape, element
                )
            return Spec(shape, element).realize(result)

        def on_meta(source: Tensor, *args: Any) -> Any:
            shape, element, _ = describe(source._shape, source._dtype, *args)
            return Spec(shape, element).abstract()

        op.register(Key.CPU, on_cpu)
        op.register(Key.Meta, on_meta)


def reduction(*schemas: str, **options: Unpack[ReductionOptions]) -> Callable[[Kernel], Reduction]:
    """Declare a `Reduction`; decorates its dtype rule."""
    return lambda rule: Reduction(schemas, rule, **options)
