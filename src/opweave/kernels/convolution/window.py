"""How a window slides over an image, as Python describes it and as kernels receive it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opweave.kernels.matmul.packing import Matrix
from opweave.native import Value, i64, loop, require, scalar_arg, scratch

RANK = 3


class Axis(NamedTuple):
    """Output `i` takes tap `t` from input `i * stride - padding + t * dilation`, or else zero.

    Padding and dilation may be negative. The fields are ints, or values inside a kernel.
    """

    outputs: Any = 1
    taps: Any = 1
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1

    def origin(self, output: Value) -> Value:
        start: Value = output * self.stride - self.padding
        return start


def as_arguments(axes: Sequence[Axis]) -> list[int]:
    return [number for axis in (*[Axis()] * (RANK - len(axes)), *axes) for number in axis]


class Window(NamedTuple):
    """Three axes, and a table with a row for each tap: its distance from the origin on each."""

    axes: tuple[Axis, ...]
    pixels: Value
    taps: Value
    reach: Matrix


def unravel(number: Value, sizes: Sequence[Value]) -> list[Value]:
    """The indices of an element, the first of them unbounded, given the sizes after the first."""
    indices = []
    for size in reversed(sizes):
        indices.append(number % size)
        number //= size
    return [number, *reversed(indices)]


def declare_window() -> Window:
    """Declare the arguments that `as_arguments` makes."""
    axes = tuple(Axis._make(scalar_arg(name, i64) for name in Axis._fields) for _ in range(RANK))
    for axis in axes:
        require((axis.outputs > 0) & (axis.taps > 0), "the window and result must not be empty")
    depth, height, width = axes
    taps = depth.taps * height.taps * width.taps
    reach = Matrix.of_rows(scratch(i64, taps * RANK), RANK)
    for tap in loop(taps):
        for column, index in enumerate(unravel(tap, (height.taps, width.taps))):
            reach.at(tap)[column] = index * axes[column].dilation
    return Window(axes, depth.outputs * height.outputs * width.outputs, taps, reach)


def is_within(index: Value, size: Value) -> Value:
    return (index >= 0) & (index < size)
