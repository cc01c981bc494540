"""What the operating system says about the processors. Needs no LLVM."""

import math
import os
from functools import cache


def _read(path: str) -> str:
    try:
        with open(path) as file:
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


def cpu_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    """The tightest CPU quota on this process's control groups, in whole processors."""
    limits = [[_read(f"{root}/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]]
    lines = _read(membership).splitlines()
    parts = next((line[3:] for line in lines if line.startswith("0::")), "").split("/")
    for depth in range(1, len(parts) + 1):
        limits.append(_read(f"{root}{'/'.join(parts[:depth])}/cpu.max").split())
    quotas = [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and all(text.isdecimal() and int(text) for text in limit)
    ]
    return min(quotas, default=None)


def available_processors() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(count, cpu_quota() or count)
