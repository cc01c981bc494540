"""Signal processing."""

from opweave.signal import windows

__all__ = ["windows"]
