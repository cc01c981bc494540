"""Apple's GPUs, which opweave does not use."""

from opweave.core.absent_devices import is_available as is_available
from opweave.core.unsupported import unsupported

is_built = is_available
get_core_count = unsupported("backends.mps.get_core_count")
get_name = unsupported("backends.mps.get_name")


def is_macos_or_newer(major: int, minor: int) -> bool:  # noqa: ARG001  # there is no MPS
    return False


def is_macos13_or_newer(minor: int = 0) -> bool:  # noqa: ARG001  # there is no MPS
    return False
