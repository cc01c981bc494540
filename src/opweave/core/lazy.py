"""Members of a package that load on first use, which keeps its import short."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from opweave._interrupts import imported


def lazy_getattr(
    package: str, modules: Collection[str] = (), homes: Mapping[str, str] | None = None
) -> Callable[[str], Any]:
    """A package's `__getattr__`, for its `modules` and for the names that `homes` places in one.

    A home is a module's full name, or starts with a dot.
    """

    def load(name: str) -> Any:
        if name in modules:
            return imported(f".{name}", package)
        if not homes or name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(imported(homes[name], package), name)
        setattr(sys.modules[package], name, value)
        return value

    return load
