"""The top-level switches for precision and determinism."""

from __future__ import annotations

from opweave.backends.properties import assign
from opweave.core import flags

_CUDA_MATMUL = flags.PRECISIONS["cuda", "matmul"]
# For the CPU and for CUDA.
_MATMUL_PRECISIONS = {
    "highest": ("ieee", "ieee"),
    "high": ("tf32", "tf32"),
    "medium": (flags.BF16_IF_FASTER, "tf32"),
}
_DEBUG_MODES = ("default", "warn", "error")


def set_float32_matmul_precision(precision: str) -> None:
    """Choose "highest", "high" or "medium". The last two allow rounding where that is faster.

    It is not with these kernels, so all three compute in full float32.
    """
    if precision not in _MATMUL_PRECISIONS:
        raise RuntimeError(f"expected one of {list(_MATMUL_PRECISIONS)}, but got {precision!r}")
    on_cpu, on_cuda = _MATMUL_PRECISIONS[precision]
    assign({flags.matmul_precision: on_cpu, _CUDA_MATMUL: on_cuda})


def get_float32_matmul_precision() -> str:
    """The lowest precision that any backend may use for float32 matrix products."""
    chosen = flags.matmul_precision.effective(), _CUDA_MATMUL.effective()
    return "medium" if "bf16" in chosen else "high" if "tf32" in chosen else "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Ask for repeatable results. Kernels give them anyway, so this only fills `empty` tensors."""
    if not isinstance(mode, bool) or not isinstance(warn_only, bool):
        raise TypeError(f"mode and warn_only must be bools, but got {mode!r} and {warn_only!r}")
    assign({flags.deterministic: mode, flags.deterministic_warn_only: warn_only})


def are_deterministic_algorithms_enabled() -> bool:
    return flags.deterministic.get()


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return flags.deterministic_warn_only.get()


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms` as a level: 0 or "default", 1 or "warn", 2 or "error"."""
    if not isinstance(debug_mode, int | str):
        raise TypeError(f"debug_mode must be an int or a str, not {type(debug_mode).__name__}")
    level = _DEBUG_MODES.index(debug_mode) if debug_mode in _DEBUG_MODES else debug_mode
    if level not in range(3):
        raise RuntimeError(f"expected 0, 1, 2 or one of {_DEBUG_MODES}, but got {debug_mode!r}")
    use_deterministic_algorithms(level != 0, warn_only=level == 1)


def get_deterministic_debug_mode() -> int:
    return 2 - flags.deterministic_warn_only.get() if flags.deterministic.get() else 0
