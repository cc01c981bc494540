"""The CPU, behind the interface that PyTorch's device modules share."""

from opweave.cpu import amp as amp


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> str:
    return "cpu"


def synchronize(device: object = None) -> None:
    """Wait for queued work. There is none, since operators finish before they return."""


def set_device(device: object) -> None:
    """There is one to choose from."""
