"""What all ranks of a group do together, in the same order.

With `async_op` each gives a `Work`. On a rank outside the group each does nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from math import prod
from typing import Any

from opweave.core.tensor import Tensor
from opweave.distributed import messages
from opweave.distributed.buffers import Buffer
from opweave.distributed.groups import Call, ProcessGroup, Transfer, own_group, place_in
from opweave.distributed.reductions import ReduceOp, Reduction
from opweave.distributed.work import Work

Group = ProcessGroup | None
_NOTHING = range(0)


def _run(
    name: str,
    group: ProcessGroup,
    async_op: bool,
    call: Call,
    result: Buffer | None,
    finish: Callable[[], None] | None = None,
    transfers: Sequence[Transfer] = (),
    **terms: Any,
) -> Work | None:
    """Start a collective, on whose `terms` all ranks must agree."""
    text = f"({', '.join(f'{key}={value}' for key, value in terms.items())})"
    if result is None:
        work = group.start(name, call, terms=text, transfers=transfers)
    else:
        store = finish or result.store
        work = group.start(
            name, call, lambda _: store(), result.tensors, terms=text, transfers=transfers
        )
    if async_op:
        group.session.keep_moving()
        return work
    work.wait()
    return None


def _exchange(
    source: Buffer | None, sent: Sequence[range], result: Buffer | None, received: Sequence[range]
) -> Call:
    """Send each rank a span of bytes, and receive one from each. They may be of any length."""

    def call(mpi: Any, on: Any) -> list[Any]:
        with (
            messages.described(mpi, source.bytes if source else None, sent) as outgoing,
            messages.described(mpi, result.bytes if result else None, received) as incoming,
        ):
            return [on.Ialltoallw(outgoing, incoming)]

    return call


def _one_each(name: str, tensors: Any, group: ProcessGroup) -> Sequence[Tensor]:
    if not isinstance(tensors, list | tuple) or len(tensors) != group.size():
        raise ValueError(f"{name} must be a list with a tensor for each of {group.size()} ranks")
    return tensors


def _check_counts(name: str, counts: Sequence[int], expected: int) -> None:
    if any(each != expected for each in counts):
        raise ValueError(
            f"expected {expected} elements in {name}, not {', '.join(map(str, counts))}"
        )


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Any = None,  # noqa: ARG001  # for GPUs
    timeout: timedelta | None = None,
) -> Work | None:
    """Wait until every rank has come here."""
    if (group := own_group(group)) is None:
        return None
    work = group.barrier()
    if async_op:
        group.session.keep_moving()
        return work
    work.wait(timeout)
    return None


def monitored_barrier(
    group: Group = None,
    timeout: timedelta | None = None,
    wait_all_ranks: bool = False,  # noqa: ARG001
) -> None:
    barrier(group, timeout=timeout)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Give every rank the values that `src` has."""
    return broadcast_together([tensor], src, group, async_op, group_src)


def broadcast_together(
    tensors: Sequence[Tensor],
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """`broadcast` of tensors of one dtype, as one message."""
    if (group := own_group(group)) is None:
        return None
    root = place_in(group, src, group_src)
    data = Buffer(tensors, read=root == group.rank(), written=root != group.rank())

    def call(mpi: Any, on: Any) -> Any:  # noqa: ARG001
        return [on.Ibcast(chunk, root) for chunk in messages.chunks(data.bytes)]

    return _run("broadcast", group, async_op, call, data, data=data, group_src=root)


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Combine the ranks' tensors, and give each the result in place."""
    if (group := own_group(group)) is None:
        return None
    data = Buffer([tensor], read=True, written=True)
    reduction = Reduction(op, data, group.size())

    def call(mpi: Any, on: Any) -> Any:
        return [on.Iallreduce(*each) for each in reduction.chunked(mpi, None, data.bytes)]

    return _run("all_reduce", group, async_op, call, data, reduction.finish, data=data, op=op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combine the ranks' tensors into that of `dst`. The others keep their values."""
    if (group := own_group(group)) is None:
        return None
    is_root = (root := place_in(group, dst, group_dst)) == group.rank()
    data = Buffer([tensor], read=True, written=is_root)
    reduction = Reduction(op, data, group.size())

    def call(mpi: Any, on: Any) -> Any:
        ends = (None, data.bytes) if is_root else (data.bytes, None)
        return [on.Ireduce(*each, root) for each in reduction.chunked(mpi, *ends)]

    finish = reduction.finish if is_root else None
    return _run("reduce", group, async_op, call, data, finish, data=data, op=op, group_dst=root)


def _all_gather(
    result: Buffer, counts: Sequence[int], tensor: Tensor, group: ProcessGroup, async_op: bool
) -> Work | None:
    own = Buffer([tensor], read=True).apart_from(result)
    _check_counts("the input", own.counts, counts[group.rank()])
    spans = result.spans(counts)

    def call(mpi: Any, on: Any) -> Any:
        if messages.is_long(result.bytes.size):
            return _exchange(own, own.spans(own.counts) * len(spans), result, spans)(mpi, on)
        pieces = [result.bytes, [*map(len, spans)], [each.start for each in spans], mpi.BYTE]
        return [on.Iallgatherv([own.bytes, mpi.BYTE], pieces)]

    return _run("all_gather", group, async_op, call, result, dtype=own.flat.dtype, counts=counts)


def _shares(name: str, whole: Buffer, group: ProcessGroup) -> list[int]:
    if whole.counts[0] % group.size():
        raise ValueError(f"the {whole.counts[0]} elements of {name} don't fit {group.size()} ranks")
    return [whole.counts[0] // group.size()] * group.size()


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fill every rank's list with the ranks' tensors, whose sizes may differ."""
    if (group := own_group(group)) is None:
        return None
    result = Buffer(_one_each("tensor_list", tensor_list, group), read=False, written=True)
    return _all_gather(result, result.counts, tensor, group, async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fill every rank's output with the ranks' inputs, one after another."""
    if (group := own_group(group)) is None:
        return None
    result = Buffer([output_tensor], read=False, written=True)
    return _all_gather(result, _shares("the output", result, group), input_tensor, group, async_op)


def _root_list(
    name: str, tensors: Any, group: ProcessGroup, root: int, own: Buffer, written: bool
) -> Buffer | None:
    if root != group.rank():
        if tensors:
            raise ValueError(f"only rank {group.ranks[root]} may give a {name}")
        return None
    listed = Buffer(_one_each(name, tensors, group), read=not written, written=written)
    _check_counts(f"each tensor of {name}", listed.counts, own.counts[0])
    _ = own.apart_from(listed) if written else listed.apart_from(own)
    return listed


def _root_spans(
    own: Buffer, listed: Buffer | None, group: ProcessGroup, root: int
) -> tuple[list[range], list[range]]:
    """What goes between this rank's tensor and each rank, and between the root's list and each."""
    to_root = [_NOTHING] * group.size()
    to_root[root] = range(own.bytes.size)
    return to_root, listed.spans(listed.counts) if listed else [_NOTHING] * group.size()


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fill the list of `dst`, by default rank 0, with the ranks' tensors."""
    if (group := own_group(group)) is None:
        return None
    root = place_in(group, 0 if dst is group_dst is None else dst, group_dst)
    own = Buffer([tensor], read=True)
    result = _root_list("gather_list", gather_list, group, root, own, written=True)
    sent, received = _root_spans(own, result, group, root)
    call = _exchange(own, sent, result, received)
    return _run("gather", group, async_op, call, result, data=own, group_dst=root)


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Give each rank its tensor from the list of `src`, by default rank 0."""
    if (group := own_group(group)) is None:
        return None
    root = place_in(group, 0 if src is group_src is None else src, group_src)
    result = Buffer([tensor], read=False, written=True)
    source = _root_list("scatter_list", scatter_list, group, root, result, written=False)
    received, sent = _root_spans(result, source, group, root)
    call = _exchange(source, sent, result, received)
    return _run("scatter", group, async_op, call, result, data=result, group_src=root)


def _reduce_scatter(
    output: Tensor,
    source: Buffer,
    counts: Sequence[int],
    op: ReduceOp,
    group: ProcessGroup,
    async_op: bool,
) -> Work | None:
    result = Buffer([output], read=False, written=True)
    _check_counts("the output", result.counts, counts[group.rank()])
    source.apart_from(result)
    reduction = Reduction(op, result, group.size())

    def call(mpi: Any, on: Any) -> Any:
        if not messages.is_long(source.bytes.size):
            sent, received, how = reduction.arguments(mpi, source.bytes, result.bytes)
            return [on.Ireduce_scatter(sent, received, counts, how)]
        return [
            on.Ireduce(*each, root)
            for root, span in enumerate(source.spans(counts))
            if span
            for each in reduction.chunked(
                mpi,
                source.bytes[span.start : span.stop],
                result.bytes if root == group.rank() else None,
            )
        ]

    terms: dict[str, Any] = {"dtype": output.dtype, "counts": counts, "op": op}
    return _run("reduce_scatter", group, async_op, call, result, reduction.finish, **terms)


def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' lists, and give each rank its own item of the result."""
    if (group := own_group(group)) is None:
        return None
    source = Buffer(_one_each("input_list", input_list, group), read=True)
    return _reduce_scatter(output, source, source.counts, op, group, async_op)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Combine the ranks' inputs, and give each rank its own share of the result."""
    if (group := own_group(group)) is None:
        return None
    source = Buffer([input], read=True)
    return _reduce_scatter(output, source, _shares("the input", source, group), op, group, async_op)


def _all_to_all(
    result: Buffer,
    received: Sequence[int],
    source: Buffer,
    sent: Sequence[int],
    group: ProcessGroup,
    async_op: bool,
) -> Work | None:
    source.apart_from(result)
    own = group.rank()
    transfers = [Transfer(own, rank, count) for rank, count in enumerate(sent)]
    transfers += [Transfer(rank, own, count) for rank, count in enumerate(received)]
    call = _exchange(source, source.spans(sent), result, result.spans(received))
    return _run(
        "all_to_all", group, async_op, call, result, None, transfers, dtype=result.flat.dtype
    )


def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Send each rank its item of the inputs, and receive an output from each."""
    if (group := own_group(group)) is None:
        return None
    outputs = _one_each("output_tensor_list", output_tensor_list, group)
    result = Buffer(outputs, read=False, written=True)
    source = Buffer(_one_each("input_tensor_list", input_tensor_list, group), read=True)
    return _all_to_all(result, result.counts, source, source.counts, group, async_op)


def _split_rows(tensor: Tensor, rows: Sequence[int] | None, ranks: int) -> list[int]:
    rows = [*map(int, rows or [len(tensor) // ranks] * ranks)]
    if len(rows) != ranks or sum(rows) != len(tensor) or min(rows) < 0:
        raise ValueError(f"can't split {len(tensor)} rows among {ranks} ranks as {rows}")
    return [each * prod(tensor.shape[1:]) for each in rows]


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` of the rows of one tensor, which are split evenly unless sizes are given."""
    if (group := own_group(group)) is None:
        return None
    result, source = Buffer([output], read=False, written=True), Buffer([input], read=True)
    received = _split_rows(output, output_split_sizes, group.size())
    sent = _split_rows(input, input_split_sizes, group.size())
    return _all_to_all(result, received, source, sent, group, async_op)


all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor
