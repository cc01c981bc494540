"""Arithmetic on sizes and strides, which may be symbolic.

Strides count elements. `None` stands for the strides of a new contiguous tensor, which is the
common case and the one that needs no arithmetic.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any, SupportsIndex, overload

from opweave.core import devices
from opweave.core.symbolic import SymInt, evaluate, expect_true, free_symbols
from opweave.core.symbolic import statically_known_true as known
from opweave.core.symbolic.values import holds_for_layout as holds

Shape = tuple[int, ...]
Strides = tuple[int, ...]
MAX_DIMS = 64


def _is_traced(size: Any) -> bool:
    """Whether a size is symbolic or a tracer's proxy, either of which has a `node`."""
    return hasattr(size, "node")


class Size(tuple[int, ...]):
    """The sizes of a tensor's dimensions."""

    __slots__ = ()

    def __new__(cls, sizes: Iterable[Any] = (), /) -> Size:
        return as_size([each if _is_traced(each) else operator.index(each) for each in sizes])

    def numel(self) -> int:
        return prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        found = _tuple_item(self, index)
        return as_size(found) if type(index) is slice else found

    def __add__(self, other: tuple[int, ...]) -> Size:  # type: ignore[override]
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: tuple[int, ...]) -> Size:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> Size:
        return Size(tuple(self) * count)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


_tuple_item = tuple.__getitem__
# A `Size` of values that need no check.
as_size: Callable[[Iterable[int]], Size] = partial(tuple.__new__, Size)


def wrap_dim(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A tensor without dimensions accepts 0 and -1."""
    rank = ndim or 1
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim})"
        )
    return dim + rank if dim < 0 else dim


def wrap_dims(dims: Sequence[int], ndim: int) -> tuple[int, ...]:
    """Distinct dimensions, counted from the front, in the order given."""
    wrapped = tuple([wrap_dim(dim, ndim) for dim in dims])
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"a dimension appears more than once in {list(dims)}")
    return wrapped


def check_shape(shape: Sequence[int]) -> None:
    """Refuse sizes that no tensor can have."""
    if len(shape) > MAX_DIMS:
        raise RuntimeError(f"a tensor has at most {MAX_DIMS} dimensions, not {len(shape)}")
    extent = 1
    for size in shape:
        if known(size < 0):
            raise RuntimeError(f"negative dimension {size} in size {list(shape)}")
        if type(size) is int:
            extent *= size or 1
    if extent >= 1 << 63:
        raise RuntimeError(f"the number of elements in size {list(shape)} overflows")


def _hint(size: Any) -> int | None:
    return size.node.hint if isinstance(size, SymInt) else size


def _stretches(size: int, other: int) -> bool:
    """Whether `size` is 1 and `other` is not. Two symbolic sizes of 1 are taken to be equal."""
    if type(size) is int and type(other) is int:
        return size == 1 != other
    return _hint(size) == 1 != _hint(other) and bool(size == 1)


def _is_one(*sizes: int) -> bool:
    """Asked before refusing sizes, so that a trace knows that the refusal does not cover 1."""
    return any(size == 1 for size in sizes)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` expand to."""
    result = [*max(shapes or [()], key=len)]
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            other = result[dim]
            if size is other or known(size == 1):
                continue
            if known(other == 1) or _stretches(other, size):
                result[dim] = size
            elif not (
                _stretches(size, other) or expect_true(size == other) or _is_one(size, other)
            ):
                listed = " and ".join(str(list(each)) for each in shapes)
                raise RuntimeError(
                    f"sizes {listed} do not broadcast: "
                    f"{other} must match {size} at non-singleton dimension {dim}"
                )
    return tuple(result)


def check_expands_to(shape: Shape, target: Shape) -> None:
    # Size by size: comparing the tuples would guard on symbolic sizes that never meet.
    fits = len(shape) <= len(target)
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if size is not wanted and not known(size == 1):
            fits = fits and (
                _stretches(size, wanted) or expect_true(size == wanted) or _is_one(size)
            )
    if not fits:
        raise RuntimeError(f"size {list(shape)} does not broadcast to {list(target)}")


def contiguous_strides(shape: Shape) -> Strides:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= (size or 1) if type(size) is int else size
    return tuple(strides[::-1])


def ordered_strides(shape: Shape, order: Sequence[int]) -> Strides | None:
    """Dense strides with the dimensions of `order` from outermost to innermost."""
    if list(order) == sorted(order):
        return None
    permuted = contiguous_strides(tuple([shape[dim] for dim in order]))
    return tuple([stride for _, stride in sorted(zip(order, permuted, strict=True))])


def is_dense_in(shape: Shape, strides: Strides | None, order: Sequence[int] | None = None) -> bool:
    """Whether the elements fill their memory without gaps in `order`; by default, row-major."""
    if strides is None:
        if order is None:
            return True
        strides = contiguous_strides(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        size = shape[dim]
        if not holds(size == 1):
            if not holds(strides[dim] == step):
                return any(holds(size == 0) for size in shape)
            step *= size
    return True


def format_order(memory_format: devices.memory_format, ndim: int) -> tuple[int, ...]:
    """The dimensions of a tensor in `memory_format`, from outermost to innermost."""
    if memory_format is devices.contiguous_format:
        return tuple(range(ndim))
    needed = {devices.channels_last: 4, devices.channels_last_3d: 5}.get(memory_format)
    if needed is None:
        raise RuntimeError(f"{memory_format} does not describe an order of dimensions")
    if ndim != needed:
        raise RuntimeError(f"{memory_format} needs a tensor of {needed} dimensions, not {ndim}")
    return (0, *range(2, ndim), 1)


def typical(size: Any) -> int:
    """A value to order strides by. The order never changes a result, so it needs no guard."""
    if not isinstance(size, SymInt):
        return int(size)
    # Sizes of 0 and 1 make strides tie, and the order must be the one that larger inputs get.
    term, hints = size.node.expr, size.node.shape_env.hints
    sizes = {each: max(hints.get(each, 1 << 16), 2) for each in free_symbols(term)}
    try:
        return int(evaluate(term, sizes))
    except ArithmeticError:  # those sizes are ones that a guard rules out
        return size.node.hint or 0


def memory_order(ndim: int, *operands: tuple[Shape, Strides]) -> list[int]:
    """Dimensions from outermost to innermost. The first operand with an opinion decides."""
    opinions = [
        [0] * (ndim - len(shape))
        + [0 if holds(n == 1) else typical(s) for n, s in zip(shape, strides, strict=True)]
        for shape, strides in operands
    ]

    def lead(first: int, second: int) -> int:
        for strides in opinions:
            if strides[first] and strides[second] and strides[first] != strides[second]:
                return strides[first] - strides[second]
        return 0

    order: list[int] = []
    for dim in reversed(range(ndim)):
        order.insert(0, dim)
        place = 0
        for inner in range(1, len(order)):
            if (ahead := lead(dim, order[inner])) > 0:
                break
            if ahead < 0:
                order[place], order[inner], place = order[inner], dim, inner
    return order


def span(shape: Shape, strides: Strides | None) -> int:
    """How many elements of storage lie from a tensor's first element to just past its last."""
    if strides is None or any(known(size == 0) for size in shape):
        return prod(shape)
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def reshaped_strides(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """Strides that show the same elements as `new_shape`, or `None` if there are none."""
    runs: list[list[int]] = []  # count and stride of each evenly spaced run, innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if holds(size == 0):
            return contiguous_strides(new_shape)
        if holds(size == 1):
            continue
        if runs and holds(stride == runs[-1][0] * runs[-1][1]):
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    runs = runs[::-1] or [[1, 1]]
    result, taken = [], 1
    for size in reversed(new_shape):
        if len(runs) > 1 and holds(taken == runs[-1][0]) and not holds(size == 1):
            runs.pop()
            taken = 1
        result.append(taken * runs[-1][1])
        taken *= size
    return tuple(result[::-1]) if len(runs) == 1 else None


def infer_size(shape: Shape, numel: int) -> Shape:
    """`shape` with its -1, if it has one, replaced so that it holds `numel` elements."""
    unknown, count = None, 1
    for dim, size in enumerate(shape):
        if type(size) is not int or size >= 0:
            count *= size
        elif size == -1 and unknown is None:
            unknown = dim
        else:
            raise RuntimeError(
                f"invalid shape {list(shape)}: sizes are 0 or more, and one may be -1"
            )
    if unknown is None:
        if expect_true(count == numel):
            return shape
    elif known(count == 0):
        if known(numel == 0):
            raise RuntimeError(f"shape {list(shape)} is ambiguous for a tensor of 0 elements")
    elif expect_true(numel % count == 0):
        return (*shape[:unknown], numel // count, *shape[unknown + 1 :])
    raise RuntimeError(f"shape '{list(shape)}' is invalid for input of size {numel}")
