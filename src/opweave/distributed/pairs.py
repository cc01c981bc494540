"""Tensors from one rank to another. Messages with the same tag arrive in order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opweave.core.tensor import Tensor
from opweave.distributed import messages
from opweave.distributed.buffers import Buffer
from opweave.distributed.errors import DistBackendError
from opweave.distributed.groups import ProcessGroup, joined_group, own_group, place_in
from opweave.distributed.work import Work

Group = ProcessGroup | None
# How long after a rank's goodbye its last message may still be on its way.
_GRACE_SECONDS = 5


def _all_gone(group: ProcessGroup, places: Sequence[int]) -> Callable[[], int | None]:
    def absent() -> int | None:
        departures = [group.session.departed.get(group.ranks[each]) for each in places]
        latest = time.monotonic() - _GRACE_SECONDS
        is_hopeless = places and all(each and each.time < latest for each in departures)
        return group.ranks[places[0]] if is_hopeless else None

    return absent


def _check_tag(group: ProcessGroup, tag: int) -> None:
    with group.session.calling() as mpi:
        largest = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
    # MPI might read a negative one as any tag.
    if not 0 <= tag <= largest:
        raise ValueError(f"this MPI library takes tags from 0 to {largest}, not {tag}")


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """Start to send a tensor, which must not change until that is over."""
    if (group := own_group(group)) is None:
        return None
    _check_tag(group, tag)
    peer, data = place_in(group, dst, group_dst), Buffer([tensor], read=True)

    def call(mpi: Any, on: Any) -> Any:
        with messages.whole(mpi, data.bytes) as message:
            return [on.Isend(message, peer, tag)]

    work = group.start("send", call, tensors=[tensor], absent=_all_gone(group, [peer]))
    group.session.keep_moving()
    return work


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """Start to receive into a tensor, from `src` or else from any rank."""
    if (group := own_group(group)) is None:
        return None
    _check_tag(group, tag)
    peer = None if src is group_src is None else place_in(group, src, group_src)
    others = [each for each in range(group.size()) if each != group.rank()]
    data = Buffer([tensor], read=False, written=True)

    def call(mpi: Any, on: Any) -> Any:
        sender = mpi.ANY_SOURCE if peer is None else peer
        with messages.whole(mpi, data.bytes) as message:
            return [on.Irecv(message, sender, tag)]

    def finish(status: Any) -> None:
        if (count := status.Get_elements(group.session.mpi.BYTE)) != data.bytes.size:
            raise DistBackendError(f"recv got {count} bytes for a tensor of {data.bytes.size}")
        data.store()

    absent = _all_gone(group, others if peer is None else [peer])
    work = group.start("recv", call, finish, [tensor], absent)
    group.session.keep_moving()
    return work


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    if (found := own_group(group)) and place_in(found, dst, group_dst) == found.rank():
        raise ValueError("a rank can't send to itself and wait: use isend")
    if work := isend(tensor, dst, group, tag, group_dst):
        work.wait()


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Receive into a tensor, and give the sender's rank in the world."""
    if (work := irecv(tensor, src, group, tag, group_src)) is None:
        return -1
    work.wait()
    return joined_group(group).ranks[work._source_rank()]


@dataclass(eq=False)
class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable[..., Work | None]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise ValueError("the op of a P2POp must be isend or irecv")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    started = [x.op(x.tensor, x.peer, x.group, x.tag, x.group_peer) for x in p2p_op_list]
    return [work for work in started if work is not None]
