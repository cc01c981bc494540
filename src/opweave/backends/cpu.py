"""The CPU that kernels are compiled for."""

from opweave.native.targets import current_target


def get_cpu_capability() -> str:
    """The instruction set in use: "AVX512", "AVX2" or "DEFAULT"."""
    name = current_target().name
    return name.upper() if name.startswith("avx") else "DEFAULT"
