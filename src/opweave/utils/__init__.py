"""Tools around models and tensors."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from opweave.utils.swapping import swap_tensors as swap_tensors

# Programs reach these with no import of their own. They load on first use.
_LAZY = ("checkpoint", "data", "dlpack", "hooks", "model_zoo")


def __getattr__(name: str) -> _ModuleType:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")
