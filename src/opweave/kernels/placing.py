"""Small kernels for positions, which a compiled graph would otherwise leave to Python."""

from __future__ import annotations

from opweave.kernels.rows import DType, require_shape
from opweave.native import (
    Value,
    Var,
    array_arg,
    i64,
    kernel,
    loop,
    require,
    scalar_arg,
    when,
)
from opweave.native.arguments import addresses_arg


@kernel
def count_kernel() -> None:
    """`run(out, start, step)`."""
    out = array_arg("out", i64, 1, writable=True)
    start, step = scalar_arg("start", i64), scalar_arg("step", i64)
    for place in loop(out.shape[0]):
        out.at(place).store(start + place * step)


@kernel
def place_kernel(dtype: DType, rank: int, from_end: bool) -> None:
    """`run(whole, target, source, index, size, stride)`: `pick_kernel`'s inverse for one index."""
    whole = array_arg("whole", dtype, writable=True)
    target = array_arg("target", dtype, rank)._replace(data=whole.data)
    source = array_arg("source", dtype, rank)
    index = array_arg("index", i64, rank)
    size, stride = scalar_arg("size", i64), scalar_arg("stride", i64)
    for array in (source, index):
        require_shape(array, *target.shape)

    def visit(writes: bool, *position: Value) -> None:
        if len(position) < rank:
            for each in loop(target.shape[len(position)]):
                visit(writes, *position, each)
            return
        value = index.at(*position).load()
        if from_end:
            value += (value < 0) * size
        require((value >= 0) & (value < size), "an index is out of bounds", IndexError)
        if writes:
            (target.at(*position) + value * stride).store(source.at(*position).load())

    visit(False)  # a bad index must leave the target as it was
    visit(True)


@kernel
def overlap_kernel() -> Value:
    """`run(arrays, lengths, chosen)`: whether a chosen array shares bytes with another."""
    starts, count = addresses_arg("arrays")
    lengths = array_arg("lengths", i64, 1, contiguous=True)
    chosen = array_arg("chosen", i64, 1, contiguous=True)
    require(lengths.shape[0] == count, "each array needs a length")
    found = Var(0)
    for place in loop(chosen.shape[0]):
        own = chosen.data[place]
        require((own >= 0) & (own < count), "there is no such array", IndexError)
        start, end = starts[own], starts[own] + lengths.data[own]
        with when(start < end):
            for other in loop(count):
                meets = (starts[other] < end) & (start < starts[other] + lengths.data[other])
                found.value += meets & (lengths.data[other] > 0) & (other != own)
    return found.value > 0
