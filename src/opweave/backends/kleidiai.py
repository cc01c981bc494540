"""Arm's KleidiAI, which opweave does not use."""

from opweave.core.absent_devices import is_available

__all__ = ["is_available"]
