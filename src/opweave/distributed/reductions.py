"""`ReduceOp`, and what stands for each in MPI."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np

import opweave as torch
from opweave.core.dtypes import dtype
from opweave.core.storage import Array
from opweave.distributed import messages
from opweave.distributed.buffers import Buffer


class ReduceOp(enum.Enum):
    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7

    RedOpType: ClassVar[type[ReduceOp]]

    @property
    def op(self) -> ReduceOp:
        return self


# PyTorch has a second class for the members, as one of its operations carries a factor.
ReduceOp.RedOpType = ReduceOp

# For each: MPI's name, and the function for where MPI has none that is right.
_MEANINGS: dict[ReduceOp, tuple[str, np.ufunc]] = {
    ReduceOp.SUM: ("SUM", np.add),
    ReduceOp.AVG: ("SUM", np.add),
    ReduceOp.PRODUCT: ("PROD", np.multiply),
    ReduceOp.MIN: ("MIN", np.minimum),
    ReduceOp.MAX: ("MAX", np.maximum),
    ReduceOp.BAND: ("BAND", np.bitwise_and),
    ReduceOp.BOR: ("BOR", np.bitwise_or),
    ReduceOp.BXOR: ("BXOR", np.bitwise_xor),
}
_BITWISE, _ORDERED = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR), (ReduceOp.MIN, ReduceOp.MAX)


@cache
def _in_mpi(mpi: Any, op: ReduceOp, element: dtype) -> tuple[Any, Any]:
    name, function = _MEANINGS[op]
    kind = np.dtype(element.numpy)
    # MPI has no small floats and no sums of truth values, and its extremes may lose a NaN.
    if kind.kind in "iu" or (kind.char in "fdFD" and op not in _ORDERED):
        return mpi.Datatype.fromcode(kind.char), getattr(mpi, name)

    def combine(theirs: Any, ours: Any, _: Any) -> None:
        with np.errstate(all="ignore"):
            result = np.frombuffer(ours, kind)
            function(np.frombuffer(theirs, kind), result, out=result)

    return mpi.Datatype.fromcode(f"u{kind.itemsize}"), mpi.Op.Create(combine, commute=True)


class Reduction:
    """An operation on the elements of a buffer, which gets the result."""

    def __init__(self, op: ReduceOp, result: Buffer, ranks: int) -> None:
        if not isinstance(op, ReduceOp):
            raise TypeError(f"op must be a ReduceOp, not {op!r}")
        element = result.flat.dtype
        is_inexact = element.is_floating_point or element.is_complex
        if op in (_BITWISE if is_inexact else (ReduceOp.AVG,)) or (
            element.is_complex and op in _ORDERED
        ):
            raise ValueError(f"ReduceOp.{op.name} does not apply to {element}")
        self._op, self._result, self._ranks = op, result, ranks

    def arguments(self, mpi: Any, source: Array | None, result: Array | None) -> tuple[Any, ...]:
        """What MPI sends, receives and does. With no `source`, the result is reduced in place."""
        datatype, op = _in_mpi(mpi, self._op, self._result.flat.dtype)
        sent = mpi.IN_PLACE if source is None else [source, datatype]
        return sent, None if result is None else [result, datatype], op

    def chunked(
        self, mpi: Any, source: Array | None, result: Array | None
    ) -> Iterator[tuple[Any, ...]]:
        """The `arguments` of one call for each chunk."""
        parts = [() if each is None else messages.chunks(each) for each in (source, result)]
        return (self.arguments(mpi, *pair) for pair in zip_longest(*parts))

    def finish(self) -> None:
        if self._op is ReduceOp.AVG:
            with torch.inference_mode():
                self._result.flat.div_(self._ranks)
        self._result.store()
