"""Process groups: which ranks take part, and the MPI communicator that joins them."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from opweave.core.tensor import Tensor
from opweave.distributed.backends import cpu_backend
from opweave.distributed.errors import DistBackendError
from opweave.distributed.session import Session
from opweave.distributed.work import Work

default_pg_timeout = timedelta(minutes=30)


class GroupMember:
    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER: Any = -100


group = GroupMember
# MPI starts once in a process, however often the default group is made and destroyed.
_session: Session | None = None
_made: Counter[tuple[int, ...]] = Counter()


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
            members = mpi.COMM_WORLD.group.Incl(self.ranks)
            self.communicator = mpi.COMM_WORLD.Create_group(members)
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
        call: Callable[[Any, Any], Any],
        finish: Callable[[], object] = lambda: None,
        tensors: Sequence[Tensor] = (),
        absent: Callable[[], int | None] | None = None,
        terms: str = "",
    ) -> Work:
        """Start `call(mpi, communicator)`: a collective, unless `absent` says whom it needs.

        The ranks of a collective must give the same name and `terms`.
        """
        session = self.session
        if self.communicator is None or GroupMember.WORLD is None:
            raise ValueError(f"{name} got a process group that has been destroyed")

        def absent_member() -> int | None:
            gone = (rank for rank in self.ranks if rank in session.departed)
            return next(
                (r for r in gone if session.departed[r].started[self._identity] < turn), None
            )

        with session.calling() as mpi:
            stages = [] if absent else [self._compare(mpi, f"{name}{terms}")]
            # The work keeps `call` alive, and with it the buffers.
            stages.append((call(mpi, self.communicator), lambda call=call: finish()))
            session.started[self._identity] += absent is None
            turn = session.started[self._identity]
            return Work(name, session, stages, self.timeout, absent or absent_member, tensors)

    def _compare(self, mpi: Any, description: str) -> tuple[Any, Callable[..., object]]:
        """Where ranks disagree on a collective, MPI would hang or give wrong numbers."""
        digest = zlib.crc32(description.encode())
        bounds = np.array([digest, -digest])

        def check() -> None:
            if bounds[0] != -bounds[1]:
                raise DistBackendError(
                    f"the ranks disagree: rank {self.session.rank} called {description}, and "
                    "another called something else"
                )

        return self.communicator.Iallreduce(mpi.IN_PLACE, bounds, mpi.MAX), check

    def barrier(self) -> Work:
        return self.start("barrier", lambda mpi, communicator: communicator.Ibarrier())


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
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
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
    """Let go of a group. The default one can be made again afterwards."""
    if (found := own_group(group)) is None or found.communicator is None:
        return
    with found.session.calling():
        found.communicator.Free()
    found.communicator = None
    if found is GroupMember.WORLD:
        GroupMember.WORLD = None


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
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
