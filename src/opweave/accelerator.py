"""The machine's accelerator, of which opweave uses none."""

from importlib import import_module
from types import ModuleType

from opweave.core import devices
from opweave.core.absent_devices import device_count, empty_cache, is_available

__all__ = ["current_accelerator", "device_count", "empty_cache", "is_available"]


def current_accelerator(check_available: bool = False) -> None:  # noqa: ARG001  # none is
    return None


def _get_device_module(device: devices.device | str | None = None) -> ModuleType:
    """The module for a kind of device, such as `torch.cuda`. By default it is the CPU's."""
    kind = devices.device(device or "cpu").type
    if kind not in ("cpu", "cuda", "mps", "xpu"):
        raise RuntimeError(f"there is no module for the device type {kind!r}")
    return import_module(f"opweave.{kind}")
