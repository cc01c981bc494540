"""Looks PyTorch's dotted names up in opweave. The alias must be installed."""

from __future__ import annotations

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from opweave.core.unsupported import is_unsupported

# A program's own operators are in other namespaces, and exist only once it runs.
_BUILT_IN_OPERATORS = ("aten", "prims", "quantized")


class Gap(NamedTuple):
    name: str
    problem: str


def _member(holder: Any, path: list[str]) -> Any:
    try:
        return getattr(holder, path[-1])
    except AttributeError:
        if not isinstance(holder, ModuleType) or path[-1].startswith("__"):
            raise
    return import_module(".".join(path))


@cache
def find_gap(name: str) -> Gap | None:
    """What is wrong with a name such as `torch.nn.Linear`, if anything is."""
    parts = name.split(".")
    if parts[1:2] == ["ops"] and parts[2:] and parts[2] not in _BUILT_IN_OPERATORS:
        return None
    value: Any = import_module(parts[0])
    for end in range(2, len(parts) + 1):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = _member(value, parts[:end])
        except (AttributeError, ImportError):
            return Gap(name, "is missing")
        except RuntimeError:  # A flag that exists, and that cannot be read in this state.
            return None
        if value is None:  # such as `version.cuda`, which is None in PyTorch's CPU builds too
            return None
        if is_unsupported(value):
            return Gap(".".join(parts[:end]), "raises when called")
    return None
