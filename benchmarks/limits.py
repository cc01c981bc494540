"""What this machine can do at best, measured with two loops in the kernel language."""

import timeit

import numpy as np

from opweave import get_num_threads
from opweave.native import (
    Var,
    array_arg,
    current_target,
    f32,
    fma,
    kernel,
    loop,
    parallel,
    reduce_sum,
)

_TURNS, _CHAINS = 2_000_000, 12  # enough chains to hide the latency of a multiply-add
_READ_BYTES = 768 << 20  # far more than a cache holds


@kernel
def _multiply() -> None:
    out = array_arg("out", f32, 2, writable=True, contiguous=True)
    lanes = current_target().lanes(np.float32)
    for thread in parallel(out.shape[0]):
        factor = out.at(thread).load(lanes)
        sums = [Var(out.at(thread)[chain], f32.vector(lanes)) for chain in range(_CHAINS)]
        for _ in loop(_TURNS):
            for each in sums:
                each.value = fma(factor, factor, each.value)
        out.at(thread).store(sum(each.value for each in sums))


@kernel
def _read(streams: int) -> None:
    data = array_arg("data", f32, 3, writable=True, contiguous=True)
    lanes = current_target().lanes(np.float32)
    for thread in parallel(data.shape[0]):
        sums = [Var(0.0, f32.vector(lanes)) for _ in range(streams)]
        for place in loop(0, data.shape[2] - lanes, lanes):
            for stream, each in enumerate(sums):
                each.value += (data.at(thread, stream) + place).load(lanes)
        data.at(thread, 0)[0] = reduce_sum(sum(each.value for each in sums))


def flops_per_second() -> float:
    out = np.zeros((get_num_threads(), 64), np.float32)
    seconds = min(timeit.repeat(lambda: _multiply()(out), number=1, repeat=60))
    return 2 * len(out) * _TURNS * _CHAINS * current_target().lanes(np.float32) / seconds


def bytes_per_second() -> float:
    """The speed of reading memory, with the best number of streams for each thread."""
    memory, threads, best = np.ones(_READ_BYTES // 4, np.float32), get_num_threads(), 0.0
    for streams in (1, 2, 4, 8):
        length = (memory.size // (threads * streams) // 1024 - 1) * 1024 + 80  # in other cache sets
        data = memory[: threads * streams * length].reshape(threads, streams, length)
        run = timeit.Timer(lambda streams=streams, data=data: _read(streams)(data))
        best = max(best, data.nbytes / min(run.repeat(6, 1)))
    return best
