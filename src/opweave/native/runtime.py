"""The routines that every kernel is linked to, and the memory that they share with Python."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable

import numpy as np

from opweave.native import llvm, pool, thread_state, threads
from opweave.native.builder import Function, Module, tracing
from opweave.native.pointers import pointer_from
from opweave.native.types import i64
from opweave.native.values import Value

_pool = (ctypes.c_int64 * pool.WORDS)()
_main_thread = ctypes.c_uint64(threading.main_thread().ident or 0)
_CELLS = llvm.keep_forever(
    {
        "opweave_pool": _pool,
        "opweave_main_thread": _main_thread,
        "opweave_thread_key": ctypes.c_int64(0),
        "opweave_threads": threads.count_cell,
        "opweave_threads_are_chosen": threads.is_chosen_cell,
    }
)


def _start_child() -> None:
    """A child has none of the workers; from zeros it starts its own, with a new mutex."""
    ctypes.memset(_pool, 0, ctypes.sizeof(_pool))
    _main_thread.value = threading.get_ident()


os.register_at_fork(after_in_child=_start_child)


def imports() -> dict[str, int]:
    """The addresses in this process that the runtime and kernels refer to by name."""
    threads.get_num_threads()  # fills its cell
    cells = {name: ctypes.addressof(cell) for name, cell in _CELLS.items()}
    return cells | {"opweave_ndarray": id(np.ndarray)}


_ROUTINES: tuple[Callable[..., Value | None], ...] = (
    thread_state.thread_state,
    thread_state.end_thread,
    thread_state.initialize,
    thread_state.take_scratch,
    thread_state.return_scratch,
    thread_state.release_gil,
    thread_state.acquire_gil,
    thread_state.handle_signals,
    thread_state.flush_denormals,
    pool.interruption,
    pool.run_range,
    pool.work,
    pool.worker,
    pool.run,
)
EXPORTS = tuple(f"opweave_{routine.__name__}" for routine in _ROUTINES)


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
