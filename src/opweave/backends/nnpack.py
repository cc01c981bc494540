"""NNPACK, which opweave does not use. Its flag is only kept."""

from contextlib import AbstractContextManager
from typing import Any

from opweave.backends.properties import assign
from opweave.core.absent_devices import is_available
from opweave.core.flags import Flag, scoped

__all__ = ["flags", "is_available", "set_flags"]

_is_enabled = Flag("nnpack's enabled", True)


def set_flags(_enabled: bool | None) -> tuple[Any, ...]:
    return assign({_is_enabled: _enabled})


def flags(enabled: bool | None = False) -> AbstractContextManager[None]:
    return scoped({_is_enabled: enabled})
