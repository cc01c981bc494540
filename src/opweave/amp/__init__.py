"""Automatic mixed precision."""

from opweave.amp.autocast_mode import (
    autocast,
    current_autocast,
    custom_bwd,
    custom_fwd,
    is_autocast_available,
)

__all__ = ["autocast", "current_autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]
