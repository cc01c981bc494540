"""The thread pool, written in the kernel language.

One job runs at a time. A thread claims a piece by decrementing `unclaimed` and only then reads
the job, which cannot change before that piece is done. The caller claims pieces too, so it waits
only for pieces that are already running, never for a worker to arrive.
"""

from __future__ import annotations

from collections.abc import Callable

from opweave.native.control import Var, loop, loop_while, otherwise, when
from opweave.native.pointers import Pointer, pointer_from, stack, symbol
from opweave.native.targets import current_target
from opweave.native.tasks import thread_count
from opweave.native.thread_state import (
    GIL_RELEASED,
    IS_IN_JOB,
    c_call,
    float_mode,
    now,
    routine_call,
    set_float_mode,
    this_thread,
)
from opweave.native.threads import MAX_THREADS
from opweave.native.types import address, i32, i64
from opweave.native.values import Operand, Value, as_value, call, constant, emit, extremum, select

_SPIN_NANOSECONDS = 400_000  # bridges the Python between two operators
_STRETCH_NANOSECONDS = 2_000_000
_PIECES_PER_THREAD = 8

# Positions in the pool's state, in 8-byte words. Contended words have a cache line each.
_TASK, _CAPTURED, _COUNT, _GRAIN, _PIECE, _PIECES, _FLOAT_MODE, _ERROR, _WORKERS = range(9)
_BUSY, _UNCLAIMED, _UNFINISHED, _SLEEPERS, _MUTEX, _WAKE, _READY, WORDS = range(16, 144, 16)


def _word(position: int) -> Pointer:
    return symbol("opweave_pool", i64) + position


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
        c_call("sched_yield")


def _run_task(task: Value, captured: Value, start: Operand, stop: Value) -> Value:
    callee = pointer_from(task, i64).address.ref
    passed = (pointer_from(captured, i64).address, as_value(start), stop)
    error = emit(address, f"call ptr {callee}({', '.join(value.typed for value in passed)})")
    return Pointer(error, i64).as_integer()


def interruption() -> Value:
    """The error that should end this thread's work: another thread's, or a signal handler's."""
    state, error = this_thread(), Var(0)
    with when(state.as_integer() != 0):
        with when(state[IS_IN_JOB] != 0):
            error.value = _word(_ERROR).atomic_load()
        with when(error.value == 0):
            error.value = routine_call("handle_signals", state.as_integer())
    return error.value


def run_range(task: Value, captured: Value, start: Value, stop: Value, length: Value) -> Value:
    """Run a task in stretches that grow to some milliseconds, and can be stopped between them.

    `length` is the address of the next stretch's length, which is a multiple of the grain.
    """
    stretch, position, error = pointer_from(length, i64), Var(start), Var(0)
    began = Var(0)
    with loop_while(lambda: (position.value < stop) & (error.value == 0)):
        error.value = routine_call("interruption")
        with when(error.value == 0):
            is_last = stretch[0] >= stop - position.value
            end = select(is_last, stop, position.value + stretch[0])
            with when(~is_last):
                began.value = now()
            error.value = _run_task(task, captured, position.value, end)
            position.value = end
            with when(~is_last), when(now() - began.value < _STRETCH_NANOSECONDS):
                stretch[0] *= select(stretch[0] < 1 << 60, 4, 1)
    return error.value


def work() -> None:
    """Run pieces of the current job until none is left to claim."""
    ticket, stretch = Var(0), stack(i64, 1)
    stretch[0], latest_grain = 0, Var(0)

    def claim() -> Value:
        ticket.value = _word(_UNCLAIMED).atomic_add(-1)
        return ticket.value > 0

    with loop_while(claim):
        task, captured, count, grain, piece = (_word(each).load() for each in range(_PIECES))
        # A worker can pass from one job to the next without leaving this loop.
        with when(grain != latest_grain.value):
            stretch[0] = latest_grain.value = grain
        start = (_word(_PIECES).load() - ticket.value) * piece
        stop = start + extremum(piece, count - start, largest=False)
        set_float_mode(_word(_FLOAT_MODE).load())
        _note(routine_call("run_range", task, captured, start, stop, stretch.as_integer()))
        _word(_UNFINISHED).atomic_add(-1)


def _note(error: Value) -> None:
    with when(error != 0):
        _word(_ERROR).atomic_store(error)


def worker(number: Value) -> None:
    def is_wanted() -> Value:
        return number < thread_count()

    def is_idle() -> Value:
        return (_word(_UNCLAIMED).atomic_load() <= 0) | ~is_wanted()

    def is_recent() -> Value:
        elapsed = now() - last_work.value
        return (elapsed >= 0) & (elapsed < _SPIN_NANOSECONDS)

    state = this_thread()
    with when(state.as_integer() != 0):
        state[GIL_RELEASED] = state[IS_IN_JOB] = 1
        with loop_while(lambda: True):
            last_work = Var(now())
            with loop_while(lambda: is_recent() & is_wanted()):
                _spin_while(is_idle)
                with when(~is_idle()):
                    routine_call("work")
                    last_work.value = now()
            c_call("pthread_mutex_lock", _word(_MUTEX).address)
            _word(_SLEEPERS).atomic_add(1)
            with when(is_idle()):
                c_call("pthread_cond_wait", _word(_WAKE).address, _word(_MUTEX).address)
            _word(_SLEEPERS).atomic_add(-1)
            c_call("pthread_mutex_unlock", _word(_MUTEX).address)


def _follow_affinity() -> None:
    """Lower a default count to the processors allowed now: servers pin workers after the fork."""
    if "linux" not in current_target().triple:
        return
    words, allowed = MAX_THREADS // 64, Var(0)
    mask = stack(i64, words)
    is_known = call("sched_getaffinity", i32, as_value(0), as_value(words * 8), mask.address) == 0
    with when(is_known & (symbol("opweave_threads_are_chosen", i64).load() == 0)):
        for place in loop(words):
            allowed.value += call("llvm.ctpop.i64", i64, mask[place])
        with when(allowed.value < thread_count()):
            symbol("opweave_threads", i64).atomic_store(allowed.value)


def _start_workers(pieces: Value) -> None:
    with when(_word(_READY).load() == 0):
        c_call("pthread_mutex_init", _word(_MUTEX).address, 0)
        c_call("pthread_cond_init", _word(_WAKE).address, 0)
        _word(_READY).store(1)
        _follow_affinity()
    # A thread that the system refuses is not asked for again: the others do its share.
    for number in loop(_word(_WORKERS).load() + 1, extremum(thread_count(), pieces, largest=False)):
        handle, entry = stack(i64, 1).address, Value(address, "@opweave_worker")
        c_call("pthread_create", handle, 0, entry, number)
        _word(_WORKERS).store(number)


def _share(task: Value, captured: Value, count: Value, grain: Value) -> Value:
    piece = ((count - 1) // grain // (thread_count() * _PIECES_PER_THREAD) + 1) * grain
    pieces = (count - 1) // piece + 1
    _start_workers(pieces)
    for position, value in enumerate((task, captured, count, grain, piece, pieces, float_mode())):
        _word(position).store(value)
    _word(_ERROR).store(0)
    _word(_UNFINISHED).store(pieces)
    _word(_UNCLAIMED).atomic_store(pieces)
    # Not under the mutex, which a descheduled worker may hold. A missed wake-up costs only time.
    with when(_word(_SLEEPERS).atomic_load() > 0):
        c_call("pthread_cond_broadcast", _word(_WAKE).address)
    state = this_thread()
    state[IS_IN_JOB] = 1
    routine_call("work")
    with loop_while(lambda: _word(_UNFINISHED).atomic_load() > 0):
        _note(routine_call("interruption"))
        _spin_while(lambda: _word(_UNFINISHED).atomic_load() > 0)
    state[IS_IN_JOB] = 0
    return _word(_ERROR).atomic_load()


def run(task: Value, captured: Value, count: Value, grain: Value) -> Value:
    grain, error = extremum(grain, 1, largest=True), Var(0)
    with when(count > grain):
        saved, has_pool = routine_call("release_gil", 1), Var(False)
        with when((thread_count() > 1) & (this_thread().as_integer() != 0)):
            has_pool.value = _word(_BUSY).atomic_exchange(1) == 0
        with when(has_pool.value):
            error.value = _share(task, captured, count, grain)
            _word(_BUSY).atomic_store(0)
        with otherwise():
            stretch = stack(i64, 1)
            stretch[0] = grain
            error.value = routine_call("run_range", task, captured, 0, count, stretch.as_integer())
        routine_call("acquire_gil", saved)
    with otherwise(), when(count > 0):
        error.value = _run_task(task, captured, 0, count)
    return error.value
