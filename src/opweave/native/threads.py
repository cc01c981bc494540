"""How many threads kernels use. Needs no LLVM."""

import ctypes
import operator
import os

from opweave.native.system import available_processors

__all__ = [
    "get_num_interop_threads",
    "get_num_threads",
    "set_num_interop_threads",
    "set_num_threads",
]

MAX_THREADS = 1024
_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # in PyTorch's order

# Native code reads the count from here at every parallel loop.
count_cell = ctypes.c_int64(0)
is_chosen_cell = ctypes.c_int64(0)  # by the user; otherwise the count follows the processors
_interop_cell = ctypes.c_int64(0)


def _requested() -> int:
    texts = (os.environ.get(name, "").partition(",")[0].strip() for name in _VARIABLES)
    counts = (int(text) for text in texts if text.isdecimal())
    return min(next(filter(None, counts), 0), MAX_THREADS)


def _default() -> int:
    return _requested() or min(available_processors(), MAX_THREADS)


def get_num_threads() -> int:
    """The number of threads that share a parallel loop, the caller included."""
    if not is_chosen_cell.value:
        count_cell.value, is_chosen_cell.value = _default(), _requested() > 0
    return count_cell.value


def set_num_threads(count: int) -> None:
    """Set the number of threads for the whole process."""
    is_chosen_cell.value, count_cell.value = 1, _checked(count)


def get_num_interop_threads() -> int:
    """The size of PyTorch's pool for TorchScript tasks. opweave only keeps the number."""
    return _interop_cell.value or _default()


def set_num_interop_threads(count: int) -> None:
    _interop_cell.value = _checked(count)


def _checked(count: int) -> int:
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise RuntimeError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    return operator.index(count)
