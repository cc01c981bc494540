"""The parts of the language that call the runtime: parallel loops, scratch memory, the GIL."""

from __future__ import annotations

from collections.abc import Iterator

from opweave.native.builder import Function, current, switch_to
from opweave.native.control import loop, require
from opweave.native.pointers import Pointer, as_index, symbol
from opweave.native.types import DTypeLike, address, as_dtype, boolean, i64
from opweave.native.values import Operand, Value, call, cast


def parallel_ranges(count: Operand, grain: Operand = 1) -> Iterator[tuple[Value, Value]]:
    """Split `range(count)` among the threads, giving the start and stop of each piece.

    Pieces start at multiples of `grain`. Up to `grain` items run on the calling thread
    with the GIL held, so it should stand for some microseconds of work.
    """
    parent, total, least = current(), as_index(count), as_index(grain)
    body = Function(parent.module, parent.module.fresh("@task"), parent)
    switch_to(body)
    start, stop = (Value(i64, parent.module.fresh("%v"), body.scopes[0]) for _ in range(2))
    parameters = f"ptr noalias %captured, {start.typed}, {stop.typed}"
    yield start, stop
    body.finish(parameters)
    switch_to(parent)
    record = parent.allocate(body.captured_bytes, 8)
    for name, (type, offset) in body.captures.items():
        place = parent.assign(f"getelementptr i8, ptr {record}, i64 {offset}")
        parent.emit(f"store {type.llvm} {name}, ptr {place}, align 8")
    task, captured = Value(address, body.name), Value(address, record)
    parent.propagate(call("opweave_run", address, task, captured, total, least).ref)


def parallel(count: Operand, grain: Operand = 1) -> Iterator[Value]:
    """Like `loop(count)`, with the iterations shared among threads at least `grain` at a time."""
    for start, stop in parallel_ranges(count, grain):
        yield from loop(start, stop)


def thread_count() -> Value:
    """The run-time value of `threads.get_num_threads()`."""
    return symbol("opweave_threads", i64).atomic_load()


def scratch(dtype: DTypeLike, count: Operand) -> Pointer:
    """Uninitialised, 64-byte aligned room for `count` elements, until the current block ends.

    Each thread keeps its scratch memory, so asking again costs nanoseconds.
    """
    elements, itemsize = as_index(count), as_dtype(dtype).itemsize
    message = "a kernel could not allocate its scratch memory"
    require((elements >= 0) & (elements < 2**56), message, MemoryError)
    memory = Pointer(call("opweave_take_scratch", address, elements * itemsize), dtype)
    require(memory.as_integer() != 0, message, MemoryError)
    current().scopes[-1].cleanups.append(lambda: call("opweave_return_scratch", address))
    return memory.confined("scratch memory", elements * itemsize)


def check_interrupt() -> None:
    """End the kernel here on Ctrl-C, or if another thread's share has failed. Takes about 30 ns.

    Parallel loops check between iterations, so only an iteration that can take seconds needs this.
    """
    current().propagate(call("opweave_interruption", address).ref)


def release_gil(condition: Operand = True) -> None:
    """Let other Python threads run until the current block ends. Parallel loops do this too."""
    state = call("opweave_release_gil", address, cast(cast(condition, boolean), i64))
    current().scopes[-1].cleanups.append(lambda: call("opweave_acquire_gil", address, state))
