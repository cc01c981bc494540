"""The machine's accelerator, of which opweave uses none."""

from opweave.core.absent_devices import device_count, empty_cache, is_available

__all__ = ["current_accelerator", "device_count", "empty_cache", "is_available"]


def current_accelerator(check_available: bool = False) -> None:
    return None
