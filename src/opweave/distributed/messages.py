"""Runs of bytes of any length, described with the 32-bit counts and offsets of MPI 3.1."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

from opweave.core.storage import Array

# A multiple of every element's size.
CHUNK_BYTES = 2**30


def is_long(size: int) -> bool:
    return size > CHUNK_BYTES


def chunks(data: Array) -> list[Array]:
    """Parts for one collective each. No bytes are still one part."""
    return [data[start : start + CHUNK_BYTES] for start in range(0, len(data) or 1, CHUNK_BYTES)]


def spans(sizes: Iterable[int]) -> list[range]:
    """Where pieces of these sizes lie, one after another."""
    return [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def _layout(mpi: Any, span: range) -> tuple[int, int, Any]:
    """A count, an offset and a datatype. Offsets within a datatype have 64 bits."""
    if not is_long(span.stop):
        return len(span), span.start, mpi.BYTE
    starts = span[::CHUNK_BYTES]
    if not starts:
        return 0, 0, mpi.BYTE
    lengths = [min(CHUNK_BYTES, span.stop - start) for start in starts]
    return 1, 0, mpi.BYTE.Create_hindexed(lengths, [*starts]).Commit()


@contextmanager
def described(mpi: Any, data: Array | None, parts: Sequence[range]) -> Iterator[list[Any]]:
    """`data` with the counts, offsets and datatypes of its parts, for a call inside the block."""
    counts, offsets, datatypes = zip(*(_layout(mpi, span) for span in parts), strict=True)
    try:
        yield [bytearray() if data is None else data, counts, offsets, datatypes]
    finally:
        for datatype in datatypes:
            if not datatype.is_predefined:
                datatype.Free()  # MPI keeps it until the call is over.


@contextmanager
def whole(mpi: Any, data: Array) -> Iterator[list[Any]]:
    """`data` as one message between two ranks."""
    with described(mpi, data, [range(len(data))]) as (_, (count,), _, (datatype,)):
        yield [data, count, datatype]
