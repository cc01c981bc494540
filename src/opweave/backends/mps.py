"""Apple's GPUs, which opweave does not use."""

from opweave.core.absent_devices import is_available as is_available

is_built = is_available


def is_macos_or_newer(major: int, minor: int) -> bool:
    return False


def is_macos13_or_newer(minor: int = 0) -> bool:
    return False
