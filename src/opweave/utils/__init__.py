"""Tools around models and tensors."""

import importlib as _importlib
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING

from opweave.utils.swapping import swap_tensors as swap_tensors

if TYPE_CHECKING:
    from opweave.utils import checkpoint as checkpoint
    from opweave.utils import data as data
    from opweave.utils import dlpack as dlpack
    from opweave.utils import hooks as hooks
    from opweave.utils import model_zoo as model_zoo

# Programs reach these with no import of their own. They load on first use.
_LAZY = ("checkpoint", "data", "dlpack", "hooks", "model_zoo")


def __getattr__(name: str) -> _ModuleType:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")
