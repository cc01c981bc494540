"""What the runtime keeps for each thread: scratch memory, the GIL, and the floating-point mode."""

from __future__ import annotations

from opweave.native.control import Var, error_record, loop, when
from opweave.native.pointers import Pointer, pointer_from, stack, symbol
from opweave.native.targets import current_target
from opweave.native.types import address, i32, i64
from opweave.native.values import Operand, Value, as_value, call, cast

_SCRATCH_SLOTS = 64
_KEPT_SCRATCH_BYTES = 32 << 20
# Taking the GIL from a busy thread costs 5 ms, so this must be much longer.
_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 100_000_000

# Positions in a thread's state, in 8-byte words. Each scratch slot is an address and a size.
# `_PYTHON_STATE` is set only in the main thread, while it is without the GIL and due to check.
GIL_RELEASED, IS_IN_JOB, _PYTHON_STATE, _LAST_CHECK, _DEPTH, _SLOTS = range(6)


def c_call(name: str, *arguments: Operand) -> Value:
    """Call a function whose arguments and result all travel in 64-bit registers."""
    return call(name, i64, *map(as_value, arguments))


def routine_call(name: str, *arguments: Operand) -> Value:
    return Pointer(call(f"opweave_{name}", address, *map(as_value, arguments)), i64).as_integer()


def this_thread() -> Pointer:
    return pointer_from(routine_call("thread_state"), i64)


def now() -> Value:
    """Nanoseconds by a clock that may be set back."""
    time = stack(i64, 2)
    c_call("clock_gettime", 0, time.address)  # the one clock with the same number everywhere
    return time[0] * 1_000_000_000 + time[1]


def initialize() -> None:
    key = symbol("opweave_thread_key", i64).address
    c_call("pthread_key_create", key, Value(address, "@opweave_end_thread"))


def thread_state() -> Value:
    """This thread's state, or null if there is no memory for it."""
    key = symbol("opweave_thread_key", i64).load()
    state = Var(c_call("pthread_getspecific", key))
    with when(state.value == 0):
        state.value = c_call("calloc", _SLOTS + 2 * _SCRATCH_SLOTS, 8)
        c_call("pthread_setspecific", key, state.value)
    return state.value


def end_thread(location: Value) -> None:
    for slot in loop(_SCRATCH_SLOTS):
        c_call("free", pointer_from(location, i64)[_SLOTS + 2 * slot])
    c_call("free", location)


def take_scratch(size: Value) -> Value:
    state, memory = this_thread(), Var(0)
    with when(state.as_integer() != 0), when(state[_DEPTH] < _SCRATCH_SLOTS):
        slot = state + _SLOTS + 2 * state[_DEPTH]
        with when(slot[1] <= size):
            c_call("free", slot[0])
            rounded = (size + 4096) & -4096
            slot[0] = c_call("aligned_alloc", 64, rounded)
            slot[1] = rounded * (slot[0] != 0)
        memory.value = slot[0]
        state[_DEPTH] += memory.value != 0
    return memory.value


def return_scratch() -> None:
    state = this_thread()
    state[_DEPTH] -= 1
    slot = state + _SLOTS + 2 * state[_DEPTH]
    with when(slot[1] > _KEPT_SCRATCH_BYTES):
        c_call("free", slot[0])
        slot[0] = slot[1] = 0


def release_gil(wanted: Value) -> Value:
    saved = Var(0)
    with when(wanted != 0):
        state = this_thread()
        with when(state.as_integer() != 0), when(state[GIL_RELEASED] == 0):
            saved.value = c_call("PyEval_SaveThread")
            is_main = c_call("pthread_self") == symbol("opweave_main_thread", i64).load()
            state[GIL_RELEASED], state[_PYTHON_STATE] = 1, saved.value * is_main
            state[_LAST_CHECK] = 0
    return saved.value


def acquire_gil(saved: Value) -> None:
    with when(saved != 0):
        state = this_thread()
        state[GIL_RELEASED] = state[_PYTHON_STATE] = 0
        c_call("PyEval_RestoreThread", saved)


def handle_signals(location: Value) -> Value:
    """Run Python's signal handlers if this is the main thread and it is time. Gives an error."""
    state, error = pointer_from(location, i64), Var(0)
    with when(state[_PYTHON_STATE] != 0):
        time = now()
        with when(state[_LAST_CHECK] == 0):
            state[_LAST_CHECK] = time
        with when(abs(time - state[_LAST_CHECK]) > _NANOSECONDS_BETWEEN_SIGNAL_CHECKS):
            was_in_job, process = state[IS_IN_JOB], call("getpid", i32)
            state[IS_IN_JOB] = 0  # a handler may run kernels of its own
            routine_call("acquire_gil", state[_PYTHON_STATE])
            has_raised = call("PyErr_CheckSignals", i32) != 0
            routine_call("release_gil", 1)
            state[IS_IN_JOB] = was_in_job
            # The other threads' shares of the job are lost to a child. A handler's own exception
            # is set already, and stands in place of this one.
            with when(has_raised | (was_in_job != 0) & (call("getpid", i32) != process)):
                record = error_record("a signal handler forked during this kernel", RuntimeError)
                error.value = Pointer(Value(address, record), i64).as_integer()
                state[_PYTHON_STATE] = 0
    return error.value


def float_mode() -> Value:
    """The control bits of this thread's floating-point unit."""
    if current_target().name == "neon":
        return call("llvm.aarch64.get.fpcr", i64)
    word = stack(i32, 1)
    call("llvm.x86.sse.stmxcsr", None, word.address)
    return cast(word[0], i64) & ~0x3F  # without the flags of past exceptions


def set_float_mode(mode: Value) -> None:
    with when(float_mode() != mode):
        if current_target().name == "neon":
            call("llvm.aarch64.set.fpcr", None, mode)
        else:
            word = stack(i32, 1)
            word[0] = cast(mode, i32)
            call("llvm.x86.sse.ldmxcsr", None, word.address)


def flush_denormals(wanted: Value) -> Value:
    """Set whether this thread treats denormal numbers as zero, and say whether it did."""
    bits, before = 1 << 24 if current_target().name == "neon" else 0x8040, float_mode()
    set_float_mode(before & ~bits | cast(wanted != 0, i64) * bits)
    return cast(before & bits != 0, i64)
