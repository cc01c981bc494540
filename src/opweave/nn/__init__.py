"""Layers, and the `Module` that models are built from."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from opweave.nn import attention, functional, init, modules, parallel, parameter, utils
from opweave.nn.modules import *  # noqa: F403
from opweave.nn.parallel import DataParallel
from opweave.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter


def __getattr__(name: str) -> _ModuleType:
    if name != "quantized":  # It is built on this package, and few programs need it.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.quantized")
