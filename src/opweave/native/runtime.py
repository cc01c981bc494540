"""The thread pool and per-thread scratch memory, written in the kernel language.

One job runs at a time. A thread claims a piece by decrementing `unclaimed` and only then reads
the job, which cannot change before that piece is done. The caller claims pieces too, so it waits
only for pieces that are already running, never for a worker to arrive.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

import numpy as np

from opweave.native import llvm, threads
from opweave.native.builder import Function, Module, tracing
from opweave.native.control import Var, loop, loop_while, otherwise, when
from opweave.native.pointers import Pointer, pointer_from, stack, symbol
from opweave.native.targets import current_target
from opweave.native.tasks import thread_count
from opweave.native.types import address, i32, i64
from opweave.native.values import Operand, Value, as_value, call, constant, emit, extremum

_SPIN_NANOSECONDS = 400_000  # bridges the Python between two operators
_PIECES_PER_THREAD = 8
_SCRATCH_SLOTS = 64
_KEPT_SCRATCH_BYTES = 32 << 20

# Positions in the pool's state, in 8-byte words. Contended words have a cache line each.
_TASK, _CAPTURED, _COUNT, _PIECE, _PIECES, _ERROR, _WORKERS = range(7)
_BUSY, _UNCLAIMED, _UNFINISHED, _SLEEPERS, _MUTEX, _WAKE, _READY = range(16, 128, 16)
# Positions in a thread's state. Each scratch slot is an address and a size.
_GIL_RELEASED, _DEPTH, _SLOTS = range(3)

_pool = (ctypes.c_int64 * 128)()
_thread_key = ctypes.c_int64(0)
# A child has none of the workers; from zeros it starts its own, with a new mutex.
os.register_at_fork(after_in_child=lambda: ctypes.memset(_pool, 0, ctypes.sizeof(_pool)))
llvm.keep_forever((_pool, _thread_key, threads.count_cell))


def imports() -> dict[str, int]:
    """The addresses in this process that the runtime and kernels refer to by name."""
    threads.count_cell.value = threads.get_num_threads()
    return {
        "opweave_pool": ctypes.addressof(_pool),
        "opweave_thread_key": ctypes.addressof(_thread_key),
        "opweave_threads": ctypes.addressof(threads.count_cell),
        "opweave_ndarray": id(np.ndarray),
    }


def _word(position: int) -> Pointer:
    return symbol("opweave_pool", i64) + position


def _c(name: str, *arguments: Operand) -> Value:
    """Call a function whose arguments and result all travel in 64-bit registers."""
    return call(name, i64, *map(as_value, arguments))


def _own(name: str, *arguments: Value) -> Value:
    return Pointer(call(f"opweave_{name}", address, *arguments), i64).as_integer()


def _pause() -> None:
    if current_target().name == "neon":
        call("llvm.aarch64.isb", None, constant(15, i32))
    else:
        call("llvm.x86.sse2.pause", None)


def _spin_while(condition: Callable[[], Value]) -> None:
    """Spin briefly, then offer the processor to any thread that is waiting for one."""
    spins = Var(0)
    with loop_while(lambda: condition() & (spins.value < 256)):
        _pause()
        spins.value += 1
    with when(condition()):
        _c("sched_yield")


def _now() -> Value:
    time = stack(i64, 2)
    _c("clock_gettime", 0, time.address)  # the one clock with the same number everywhere
    return time[0] * 1_000_000_000 + time[1]


def _run_task(task: Value, captured: Value, start: Operand, stop: Value) -> Value:
    callee = pointer_from(task, i64).address.ref
    passed = (pointer_from(captured, i64).address, as_value(start), stop)
    error = emit(address, f"call ptr {callee}({', '.join(value.typed for value in passed)})")
    return Pointer(error, i64).as_integer()


def _initialize() -> None:
    key = symbol("opweave_thread_key", i64).address
    _c("pthread_key_create", key, Value(address, "@opweave_end_thread"))


def _thread_state() -> Value:
    """This thread's state, or null if there is no memory for it."""
    key = symbol("opweave_thread_key", i64).load()
    state = Var(_c("pthread_getspecific", key))
    with when(state.value == 0):
        state.value = _c("calloc", _SLOTS + 2 * _SCRATCH_SLOTS, 8)
        _c("pthread_setspecific", key, state.value)
    return state.value


def _end_thread(location: Value) -> None:
    for slot in loop(_SCRATCH_SLOTS):
        _c("free", pointer_from(location, i64)[_SLOTS + 2 * slot])
    _c("free", location)


def _take_scratch(size: Value) -> Value:
    state, memory = pointer_from(_own("thread_state"), i64), Var(0)
    with when(state.as_integer() != 0), when(state[_DEPTH] < _SCRATCH_SLOTS):
        slot = state + _SLOTS + 2 * state[_DEPTH]
        with when(slot[1] <= size):
            _c("free", slot[0])
            rounded = (size + 4096) & -4096
            slot[0] = _c("aligned_alloc", 64, rounded)
            slot[1] = rounded * (slot[0] != 0)
        memory.value = slot[0]
        state[_DEPTH] += memory.value != 0
    return memory.value


def _return_scratch() -> None:
    state = pointer_from(_own("thread_state"), i64)
    state[_DEPTH] -= 1
    slot = state + _SLOTS + 2 * state[_DEPTH]
    with when(slot[1] > _KEPT_SCRATCH_BYTES):
        _c("free", slot[0])
        slot[0] = slot[1] = 0


def _release_gil(wanted: Value) -> Value:
    saved = Var(0)
    with when(wanted != 0):
        state = pointer_from(_own("thread_state"), i64)
        with when(state.as_integer() != 0), when(state[_GIL_RELEASED] == 0):
            state[_GIL_RELEASED] = 1
            saved.value = _c("PyEval_SaveThread")
    return saved.value


def _acquire_gil(saved: Value) -> None:
    with when(saved != 0):
        pointer_from(_own("thread_state"), i64)[_GIL_RELEASED] = 0
        _c("PyEval_RestoreThread", saved)


def _work() -> None:
    """Run pieces of the current job until none is left to claim."""
    ticket = Var(0)

    def claim() -> Value:
        ticket.value = _word(_UNCLAIMED).atomic_add(-1)
        return ticket.value > 0

    with loop_while(claim):
        piece = _word(_PIECE).load()
        start = (_word(_PIECES).load() - ticket.value) * piece
        stop = start + extremum(piece, _word(_COUNT).load() - start, largest=False)
        error = _run_task(_word(_TASK).load(), _word(_CAPTURED).load(), start, stop)
        with when(error != 0):
            _word(_ERROR).atomic_store(error)
        _word(_UNFINISHED).atomic_add(-1)


def _worker(number: Value) -> None:
    def is_wanted() -> Value:
        return number < thread_count()

    def is_idle() -> Value:
        return (_word(_UNCLAIMED).atomic_load() <= 0) | ~is_wanted()

    def is_recent() -> Value:
        elapsed = _now() - last_work.value
        return (elapsed >= 0) & (elapsed < _SPIN_NANOSECONDS)

    state = pointer_from(_own("thread_state"), i64)
    with when(state.as_integer() != 0):
        state[_GIL_RELEASED] = 1
        with loop_while(lambda: True):
            last_work = Var(_now())
            with loop_while(lambda: is_recent() & is_wanted()):
                _spin_while(is_idle)
                with when(~is_idle()):
                    _own("work")
                    last_work.value = _now()
            _c("pthread_mutex_lock", _word(_MUTEX).address)
            _word(_SLEEPERS).atomic_add(1)
            with when(is_idle()):
                _c("pthread_cond_wait", _word(_WAKE).address, _word(_MUTEX).address)
            _word(_SLEEPERS).atomic_add(-1)
            _c("pthread_mutex_unlock", _word(_MUTEX).address)


def _start_workers(wanted: Value) -> None:
    with when(_word(_READY).load() == 0):
        _c("pthread_mutex_init", _word(_MUTEX).address, 0)
        _c("pthread_cond_init", _word(_WAKE).address, 0)
        _word(_READY).store(1)
    # A thread that the system refuses is not asked for again: the others do its share.
    for number in loop(_word(_WORKERS).load() + 1, wanted + 1):
        handle, entry = stack(i64, 1).address, Value(address, "@opweave_worker")
        _c("pthread_create", handle, 0, entry, number)
        _word(_WORKERS).store(number)


def _share(task: Value, captured: Value, count: Value, grain: Value) -> Value:
    threads = thread_count()
    piece = ((count - 1) // grain // (threads * _PIECES_PER_THREAD) + 1) * grain
    pieces = (count - 1) // piece + 1
    _start_workers(extremum(threads, pieces, largest=False) - 1)
    job = {_TASK: task, _CAPTURED: captured, _COUNT: count, _PIECE: piece, _PIECES: pieces}
    for position, value in job.items():
        _word(position).store(value)
    _word(_ERROR).store(0)
    _word(_UNFINISHED).store(pieces)
    _word(_UNCLAIMED).atomic_store(pieces)
    # Not under the mutex, which a descheduled worker may hold. A missed wake-up costs only time.
    with when(_word(_SLEEPERS).atomic_load() > 0):
        _c("pthread_cond_broadcast", _word(_WAKE).address)
    _own("work")
    with loop_while(lambda: _word(_UNFINISHED).atomic_load() > 0):
        _spin_while(lambda: _word(_UNFINISHED).atomic_load() > 0)
    return _word(_ERROR).atomic_load()


def _run(task: Value, captured: Value, count: Value, grain: Value) -> Value:
    grain = extremum(grain, 1, largest=True)
    saved = _own("release_gil", (count > grain) * 1)
    error, has_pool = Var(0), Var(False)
    with when((count > grain) & (thread_count() > 1)):
        has_pool.value = _word(_BUSY).atomic_exchange(1) == 0
    with when(has_pool.value):
        error.value = _share(task, captured, count, grain)
        _word(_BUSY).atomic_store(0)
    with otherwise(), when(count > 0):
        error.value = _run_task(task, captured, 0, count)
    _own("acquire_gil", saved)
    return error.value


_ROUTINES: tuple[Callable[..., Value | None], ...] = (
    _thread_state,
    _end_thread,
    _initialize,
    _take_scratch,
    _return_scratch,
    _release_gil,
    _acquire_gil,
    _work,
    _worker,
    _run,
)
EXPORTS = tuple(f"opweave{routine.__name__}" for routine in _ROUTINES)


def source() -> str:
    """The IR of the runtime. Every routine takes 64-bit words and returns one."""
    module = Module()
    for name, routine in zip(EXPORTS, _ROUTINES, strict=True):
        with tracing(Function(module, f"@{name}")) as function:
            words = [Value(i64, f"%word{n}") for n in range(routine.__code__.co_argcount)]
            result = routine(*words)
            returned = pointer_from(0 if result is None else result, i64).address.ref
            function.finish(", ".join(word.typed for word in words), returned, exported=True)
    return str(module)
