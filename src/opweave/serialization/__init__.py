"""Checkpoints in PyTorch's formats. docs/checkpoints.md is the guide."""

from opweave.serialization.allowed import (
    add_safe_globals,
    clear_safe_globals,
    get_safe_globals,
    safe_globals,
)
from opweave.serialization.checkpoints import load, save
from opweave.serialization.names import _get_layout  # noqa: F401

__all__ = [
    "add_safe_globals",
    "clear_safe_globals",
    "get_safe_globals",
    "load",
    "safe_globals",
    "save",
]
