"""What the operating system says about the processors and the memory. Needs no LLVM."""

import math
import os
import resource
from functools import cache

_CGROUPS = "/sys/fs/cgroup"
_MEMBERSHIP = "/proc/self/cgroup"


def _read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read().strip()
    except OSError:
        return ""


@cache
def cache_sizes() -> tuple[int, int]:
    """Bytes of level 1 and level 2 data cache, with modest guesses where they are unknown."""
    sizes = {"1": 32 << 10, "2": 512 << 10}
    for index in range(3):
        folder = f"/sys/devices/system/cpu/cpu0/cache/index{index}"
        kibibytes = _read(f"{folder}/size").removesuffix("K")
        if kibibytes.isdecimal() and int(kibibytes) and _read(f"{folder}/type") != "Instruction":
            sizes[_read(f"{folder}/level")] = int(kibibytes) << 10
    return sizes["1"], sizes["2"]


def _groups(controller: str, root: str, membership: str) -> list[str]:
    """The folders of this process's control groups and their ancestors, in either version."""
    paths = {f"{root}/{controller}": "", str(root): ""}
    for line in _read(membership).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            paths[str(root)] = path
        elif controller in controllers.split(","):
            paths[f"{root}/{controller}"] = path
    return [
        mount + "/".join(path.split("/")[:depth])
        for mount, path in paths.items()
        for depth in range(1, path.count("/") + 2)
    ]


def cpu_quota(root: str = _CGROUPS, membership: str = _MEMBERSHIP) -> int | None:
    """The tightest CPU quota on this process's control groups, in whole processors."""
    limits = [
        _read(f"{group}/cpu.max").split()
        or [_read(f"{group}/cpu.cfs_{name}_us") for name in ("quota", "period")]
        for group in _groups("cpu", root, membership)
    ]
    quotas = [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and all(text.isdecimal() and int(text) for text in limit)
    ]
    return min(quotas, default=None)


@cache
def _quota_of(process: int) -> int | None:
    """Read once in each process, since that opens many files."""
    return cpu_quota()


def available_processors() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(count, _quota_of(os.getpid()) or count)


def _launcher_processors() -> int:
    """How many processors the ranks that this process's launcher started can have among them."""
    # A launcher gives each rank a process group, whose leader may be a script around this process.
    fields = _read(f"/proc/{os.getpgrp()}/stat").rpartition(")")[2].split()
    if not fields:
        return os.cpu_count() or 1
    own = os.sched_getaffinity(0)
    try:
        # The kernel takes away what lies outside this process's cpuset.
        os.sched_setaffinity(0, own | os.sched_getaffinity(int(fields[1])))
        widest = os.sched_getaffinity(0)
        os.sched_setaffinity(0, own)
    except OSError:
        return len(own)
    return len(widest)


def share_of_processors(ranks: int) -> int:
    """The threads for one of a machine's ranks, whether or not it is bound to some processors."""
    shared = min(_launcher_processors(), _quota_of(os.getpid()) or math.inf)
    return max(1, min(available_processors(), int(shared) // ranks))


def memory_limit(root: str = _CGROUPS, membership: str = _MEMBERSHIP) -> int | None:
    """The most bytes that this process could ever hold, swap included. Known only on Linux."""
    lines = map(str.split, _read("/proc/meminfo").splitlines())
    totals = {line[0]: int(line[1]) << 10 for line in lines if line[0].endswith("Total:")}
    if "MemTotal:" not in totals:
        return None
    limits = [
        _read(f"{group}/{name}")
        for group in _groups("memory", root, membership)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    resident = min([totals["MemTotal:"], *(int(each) for each in limits if each.isdecimal())])
    return resident + totals.get("SwapTotal:", 0)


def is_address_space_scarce() -> bool:
    """Whether pages that are mapped count against some limit even if they are never touched."""
    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    is_limited = any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)
    return is_limited or _read("/proc/sys/vm/overcommit_memory") == "2"
