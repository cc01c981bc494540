"""Automatic mixed precision."""

from opweave.amp.autocast_mode import (
    autocast,
    current_autocast,
    custom_bwd,
    custom_fwd,
    is_autocast_available,
)
from opweave.amp.grad_scaler import GradScaler

__all__ = [
    "GradScaler",
    "autocast",
    "current_autocast",
    "custom_bwd",
    "custom_fwd",
    "is_autocast_available",
]
