"""OpenMP, which opweave does not use: it has a thread pool of its own."""

from opweave.core.absent_devices import is_available

__all__ = ["is_available"]
