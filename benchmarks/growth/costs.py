"""Measures a job at two sizes, and says what grew too fast."""

import math
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from opweave.kernels import memory

FACTOR = 10
# A cost may grow this much faster than the job. Time also pays for falling out of a cache.
TIME_SLACK, MEMORY_SLACK = 3.0, 2.0
# Temporaries dwarf the inputs and results from this many times their size.
DWARFING = 12
# Less than this is noise, or a kernel's fixed workspace.
LEAST_SECONDS, LEAST_BYTES = 0.003, 2 << 20


class Job(NamedTuple):
    run: Callable[[], object]
    size: float  # what its memory may be proportional to
    work: float | None  # the same for its time, if that is known
    data: int | None = None  # the bytes of its inputs and results


def seconds(job: Job) -> float:
    """CPU time, which unlike the clock's does not count other processes."""
    start = time.process_time()
    job.run()
    return time.process_time() - start


def peak_bytes(job: Job) -> int:
    """The most that the job holds in Python objects and arrays. It is the same in every run."""
    with patch.object(memory, "_LARGEST_RECYCLED", 0):  # tracemalloc can't see recycled blocks
        tracemalloc.start()
        try:
            job.run()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class Cost(NamedTuple):
    job: Job
    seconds: float
    peak: int

    @staticmethod
    def of(job: Job) -> "Cost":
        return Cost(job, seconds(job), peak_bytes(job))


def dwarfing(cost: Cost) -> list[str]:
    data = cost.job.data
    if data is None or cost.peak <= max(DWARFING * data, LEAST_BYTES):
        return []
    return [f"{cost.peak / 1e6:.1f} MB for inputs and results of {data / 1e6:.2f} MB"]


def outgrowing(small: Cost, large: Cost, time_slack: float = TIME_SLACK) -> list[str]:
    found, grown = [], large.job.size / small.job.size
    if large.peak > max(MEMORY_SLACK * grown * small.peak, LEAST_BYTES + (large.job.data or 0)):
        found.append(f"memory x{large.peak / small.peak:.0f} for a job x{grown:.0f}")
    if small.job.work and large.job.work:
        grown, before, after = large.job.work / small.job.work, small.seconds, math.inf
        for attempt in range(3):  # Noise only adds time, so a suspect gets more tries.
            after = min(after, seconds(large.job) if attempt else large.seconds)
            if after <= max(time_slack * grown * before, LEAST_SECONDS):
                return found
        found.append(f"time x{after / before:.0f} for a job x{grown:.0f}")
    return found
