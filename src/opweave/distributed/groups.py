"""Process groups: which ranks take part, and the MPI communicator that joins them."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from opweave.core.tensor import Tensor
from opweave.distributed.backends import cpu_backend
from opweave.distributed.errors import DistBackendError
from opweave.distributed.session import Session
from opweave.distributed.work import Work

default_pg_timeout = timedelta(minutes=30)
# Takes mpi4py's module and a communicator, and gives the requests that it started.
Call = Callable[[Any, Any], Sequence[Any]]


class Transfer(NamedTuple):
    """What one rank of a group gives another. Both must state it alike."""

    sender: int
    receiver: int
    content: int | str


class GroupMember:
    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER: Any = -100


group = GroupMember
# MPI starts once in a process, however often the default group is made and destroyed.
_session: Session | None = None
_made: Counter[tuple[int, ...]] = Counter()
_open: dict[ProcessGroup, None] = {}


class ProcessGroup:
    """Some ranks of the job, in an order."""

    def __init__(
        self, session: Session, ranks: Sequence[int], backend: str, timeout: timedelta
    ) -> None:
        self.session, self.ranks, self.timeout = session, tuple(ranks), timeout
        self._backend = backend
        _made[self.ranks] += 1
        self._identity = self.ranks, _made[self.ranks]  # the same on every member
        with session.calling() as mpi:
            everyone = mpi.COMM_WORLD.Get_group()
            members = everyone.Incl(self.ranks)
            self.communicator = mpi.COMM_WORLD.Create_group(members)
            members.Free()
            everyone.Free()
        _open[self] = None
        self._collectives: deque[Work] = deque()
        self._rank = self.ranks.index(session.rank)

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self.ranks)

    def name(self) -> str:
        return self._backend

    def __deepcopy__(self, memo: object) -> ProcessGroup:
        return self

    def start(
        self,
        name: str,
        call: Call,
        finish: Callable[[Any], object] = lambda status: None,
        tensors: Sequence[Tensor] = (),
        absent: Callable[[], int | None] | None = None,
        terms: str = "",
        transfers: Sequence[Transfer] = (),
    ) -> Work:
        """Start `call(mpi, communicator)`: a collective, unless `absent` says whom it needs.

        The ranks of a collective must give the same name and `terms`, and matching `transfers`.
        """
        session, communicator = self.session, self.communicator
        if communicator is None:
            raise ValueError(f"{name} got a process group that has been destroyed")

        def steps(status: Any) -> Iterator[Sequence[Any]]:
            if absent is None:
                yield from self._compare(communicator, f"{name}{terms}", transfers)
            yield call(session.mpi, communicator)
            finish(status)

        def absent_member() -> int | None:
            gone = (rank for rank in self.ranks if rank in session.departed)
            return next(
                (r for r in gone if session.departed[r].started[self._identity] < turn), None
            )

        with session.calling():
            session.started[self._identity] += absent is None
            turn = session.started[self._identity]
            queue = deque() if absent else self._collectives
            work = Work(name, session, steps, queue, self.timeout, absent or absent_member, tensors)
            work.advance()
        return work

    def _compare(
        self, communicator: Any, description: str, transfers: Sequence[Transfer]
    ) -> Iterator[Sequence[Any]]:
        """Where ranks disagree on a collective, MPI would hang, abort or give wrong numbers.

        Each transfer is stated at both its ends, so the digests cancel if all agree. The
        description counts as one to the next rank, around a ring.
        """
        own, size = self._rank, self.size()
        ring = [Transfer(rank % size, (rank + 1) % size, description) for rank in (own - 1, own)]
        digests = (blake2b(repr(x).encode(), digest_size=8).digest() for x in (*ring, *transfers))
        balance = np.bitwise_xor.reduce(np.frombuffer(b"".join(digests), np.int64), keepdims=True)
        mpi = self.session.mpi
        yield [communicator.Iallreduce(mpi.IN_PLACE, balance, mpi.BXOR)]
        if balance[0]:
            sizes = "".join(f", {n} elements from {a} to {b}" for a, b, n in transfers)
            raise DistBackendError(
                f"the ranks disagree: rank {self.session.rank} called {description}{sizes}, "
                "and another called something else"
            )

    def barrier(self) -> Work:
        return self.start("barrier", lambda mpi, communicator: [])  # The comparison is one.

    def close(self) -> None:
        """Refuse new work, and free the communicator after the collectives that have started."""
        communicator, self.communicator = self.communicator, None
        del _open[self]

        def steps(status: Any) -> Iterator[Sequence[Any]]:  # noqa: ARG001
            communicator.Free()
            yield []

        queue = self._collectives
        Work("close", self.session, steps, queue, self.timeout, lambda: None, ()).advance()


def is_initialized() -> bool:
    return GroupMember.WORLD is not None


def _get_default_group() -> ProcessGroup:
    if GroupMember.WORLD is None:
        raise ValueError("there is no default process group: call init_process_group first")
    return GroupMember.WORLD


def own_group(group: Any) -> ProcessGroup | None:
    """The group that an argument means, or None if this rank is not in it."""
    if group is None or isinstance(group, ProcessGroup):
        return group or _get_default_group()
    if isinstance(group, int) and group == GroupMember.NON_GROUP_MEMBER:
        return None
    raise TypeError(f"expected a process group, not {type(group).__name__}")


def joined_group(group: Any) -> ProcessGroup:
    if (found := own_group(group)) is None:
        raise ValueError("this rank is not in the given process group")
    return found


def _checked_timeout(timeout: timedelta | None) -> timedelta:
    if not isinstance(timeout, timedelta | None):
        raise TypeError(f"timeout must be a datetime.timedelta, not {type(timeout).__name__}")
    return timeout or default_pg_timeout


def _check_place(name: str, given: int, variable: str, actual: int, size: int) -> None:
    """Without this, processes that MPI did not start would each train alone, and not know it."""
    expected = str(given) if given >= 0 else os.environ.get(variable, "").strip()
    if expected not in ("", str(actual)):
        raise ValueError(
            f"{name} is said to be {expected}, but MPI has {actual}, in a job of {size}. Start the "
            "ranks with `opweave run --nproc N`, mpiexec or srun, not with torchrun or spawn"
        )


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,  # noqa: ARG001  # MPI finds the ranks
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,  # noqa: ARG001  # MPI finds the ranks
    group_name: str = "",  # noqa: ARG001  # a label
    pg_options: Any = None,  # noqa: ARG001  # for NCCL
    device_id: Any = None,  # noqa: ARG001  # for GPUs
) -> None:
    """Make the default group, of all the job's ranks.

    MPI's launcher has introduced them, so `init_method` and `store` are not needed.
    """
    global _session
    if is_initialized():
        raise ValueError("the default process group has been initialized already")
    backend, timeout = cpu_backend(backend), _checked_timeout(timeout)
    session = _session = _session or Session(timeout.total_seconds())
    _check_place("the world size", world_size, "WORLD_SIZE", session.size, session.size)
    _check_place("the rank", rank, "RANK", session.rank, session.size)
    GroupMember.WORLD = ProcessGroup(session, range(session.size), backend, timeout)


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Let go of a group. The default one takes all others with it, and can be made again."""
    if (found := own_group(group)) is None or found.communicator is None:
        return
    with found.session.calling():
        for each in [*_open] if found is GroupMember.WORLD else [found]:
            each.close()
    if found is GroupMember.WORLD:
        GroupMember.WORLD = None


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,  # noqa: ARG001  # for NCCL
    use_local_synchronization: bool = False,
    group_desc: str | None = None,  # noqa: ARG001  # a label
    device_id: Any = None,  # noqa: ARG001  # for GPUs
    sort_ranks: bool = True,
) -> Any:
    """A group of some ranks. All ranks call this, or with local synchronization its members."""
    world = _get_default_group()
    members = list(world.ranks if ranks is None else sorted(ranks) if sort_ranks else ranks)
    if len({*members} & {*world.ranks}) != len(members):
        raise ValueError(f"ranks must differ and be from 0 to {world.size() - 1}, not {members}")
    backend, timeout = cpu_backend(backend or world.name()), _checked_timeout(timeout)
    if not use_local_synchronization:
        world.barrier().wait()  # which can time out, unlike the making of a communicator
    if world.rank() not in members:
        return GroupMember.NON_GROUP_MEMBER
    return ProcessGroup(world.session, [*map(int, members)], backend, timeout)


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]], *args: Any, **kwargs: Any
) -> tuple[Any, list[Any]]:
    """Disjoint groups, with `new_group`'s options. Gives this rank's group, and them all."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if not listed or len({*listed}) != len(listed):
        raise ValueError("there must be subgroups, and no rank may be in two of them")
    made = [new_group(ranks, *args, **kwargs) for ranks in ranks_per_subgroup_list]
    return next(filter(own_group, made), None), made


def new_subgroups(
    group_size: int | None = None, group: ProcessGroup | None = None, *args: Any, **kwargs: Any
) -> tuple[Any, list[Any]]:
    """Groups of `group_size` neighbouring ranks. Gives this rank's group, and them all."""
    ranks = joined_group(group).ranks
    if group_size is None or group_size < 1 or len(ranks) % group_size:
        raise ValueError(f"group_size must divide the {len(ranks)} ranks, and {group_size} doesn't")
    parts = [ranks[start : start + group_size] for start in range(0, len(ranks), group_size)]
    return new_subgroups_by_enumeration(parts, *args, **kwargs)


def get_rank(group: ProcessGroup | None = None) -> int:
    return found.rank() if (found := own_group(group)) else -1


def get_world_size(group: ProcessGroup | None = None) -> int:
    return found.size() if (found := own_group(group)) else -1


def get_backend(group: ProcessGroup | None = None) -> str:
    """The name that was asked for."""
    return joined_group(group).name()


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    return list(joined_group(group).ranks)


def get_group_rank(group: ProcessGroup, global_rank: int) -> int:
    if global_rank not in (ranks := joined_group(group).ranks):
        raise ValueError(f"rank {global_rank} is not in the group of {list(ranks)}")
    return ranks.index(global_rank)


def get_global_rank(group: ProcessGroup, group_rank: int) -> int:
    if group_rank not in range(len(ranks := joined_group(group).ranks)):
        raise ValueError(f"a group of {len(ranks)} has no rank {group_rank}")
    return ranks[group_rank]


def place_in(group: ProcessGroup, global_rank: int | None, group_rank: int | None) -> int:
    """The rank in `group` that a pair of arguments such as `src` and `group_src` names."""
    if (global_rank is None) == (group_rank is None):
        raise ValueError("give the other rank once: in the world, or in the group")
    if group_rank is not None:
        global_rank = get_global_rank(group, group_rank)
    assert global_rank is not None
    return get_group_rank(group, global_rank)


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    if (rank := os.environ.get("LOCAL_RANK", fallback_rank)) is None:
        raise RuntimeError("LOCAL_RANK is not set: use `opweave run`, or give a fallback_rank")
    return int(rank)
