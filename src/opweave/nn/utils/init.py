"""Building a module without paying for its initialization."""

from __future__ import annotations

import inspect
from typing import Any

from opweave.nn.modules import Module


def skip_init(module_cls: type[Module], *args: Any, **kwargs: Any) -> Module:
    """An instance whose parameters and buffers are uninitialized. It draws no random numbers."""
    if not issubclass(module_cls, Module):
        raise RuntimeError(f"expected a Module, not {module_cls}")
    if "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError(
            f"{module_cls.__name__} needs a 'device' argument to skip initialization"
        )
    device = kwargs.pop("device", "cpu")
    return module_cls(*args, **kwargs, device="meta").to_empty(device=device)
