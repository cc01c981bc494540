"""Batches of sequences that differ in length."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import opweave
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import SymInt, expect_true, sym_max
from opweave.core.tensor import Tensor


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    return None if permutation is None else permutation.argsort()


def sequence_count(batch_sizes: Tensor) -> Any:
    """The first of the batch sizes. In a trace, it is the size of the batch that was packed."""
    count = getattr(batch_sizes, "_traced_count", None)
    return batch_sizes[0].item() if count is None else count


class PackedSequence(_Fields):
    """Sequences without padding, longest first: step `t` has `batch_sizes[t]` rows of `data`."""

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Any = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes is None:
            data, batch_sizes = data
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert or move `data` as `Tensor.to` does. `batch_sizes` stays on the CPU."""
        data = self.data.to(*args, **kwargs)
        if data is self.data:
            return self
        orders = (self.sorted_indices, self.unsorted_indices)
        moved = (None if each is None else each.to(data.device) for each in orders)
        return type(self)(data, self.batch_sizes, *moved)

    def cpu(self) -> Self:
        return self.to("cpu")

    def double(self) -> Self:
        return self.to(opweave.float64)

    def float(self) -> Self:
        return self.to(opweave.float32)

    def half(self) -> Self:
        return self.to(opweave.float16)

    def long(self) -> Self:
        return self.to(opweave.int64)

    def int(self) -> Self:
        return self.to(opweave.int32)

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Drop the padding of `(steps, batch, ...)`. With `enforce_sorted`, the longest come first."""
    lengths, order = opweave.as_tensor(lengths, dtype=opweave.int64, device="cpu"), None
    if not enforce_sorted:
        batch_dim = 0 if batch_first else 1
        if lengths.ndim != 1 or not expect_true(lengths.size(0) == input.size(batch_dim)):
            raise RuntimeError(f"expected {input.size(batch_dim)} lengths, not {lengths.shape}")
        lengths, order = lengths.sort(descending=True, stable=True)
        order = order.to(input.device)
        input = input.index_select(batch_dim, order)
    data, batch_sizes = aten._pack_padded_sequence(input, lengths, batch_first)
    if isinstance(batch_sizes.size(0), SymInt):
        batch_sizes._traced_count = input.size(0 if batch_first else 1)
    return PackedSequence(data, batch_sizes, order)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch in its original order, and the lengths."""
    data, batch_sizes, _, order = sequence
    padded, lengths = aten._pad_packed_sequence(data, batch_sizes, False, padding_value, 0)
    opweave._check(padded.size(1) == sequence_count(batch_sizes))
    if total_length is not None:
        # Here, because the operator's schema would fix a symbolic length.
        longest = batch_sizes.size(0)
        if not expect_true(total_length >= longest):
            raise ValueError(f"{total_length=} is less than the longest length, {longest}")
        rest = padded.new_full((total_length - longest, *padded.shape[1:]), padding_value)
        padded = aten.cat([padded, rest])
    padded = padded.transpose(0, 1) if batch_first else padded
    if order is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order.cpu()]


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors of `(length, ...)` after padding them to the longest."""
    sequences = list(sequences)
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
    if not sequences:
        raise RuntimeError("received an empty list of sequences")
    first, longest = sequences[0], reduce(sym_max, (each.size(0) for each in sequences))
    filler = first.new_full((longest, *first.shape[1:]), padding_value)
    pieces = [[each.to(first.dtype), filler[each.size(0) :]] for each in sequences]
    way = 1 if padding_side == "right" else -1
    padded: Tensor = aten.stack([aten.cat(each[::way]) for each in pieces], int(not batch_first))
    return padded


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    """Undo `pad_sequence`."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[: int(length)].clone() for row, length in zip(rows, lengths, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack tensors of `(length, ...)`."""
    lengths = [each.size(0) for each in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undo `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
