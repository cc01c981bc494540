"""Handles that undo the registration of a hook."""

from opweave.core.handles import RemovableHandle

__all__ = ["RemovableHandle"]
