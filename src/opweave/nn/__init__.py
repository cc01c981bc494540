"""Layers, and the `Module` that models are built from."""

from opweave.core.lazy import lazy_getattr as _lazy_getattr
from opweave.nn import attention, functional, init, modules, parallel, parameter, utils
from opweave.nn.modules import *  # noqa: F403
from opweave.nn.parallel import DataParallel
from opweave.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

# It is built on this package, and few programs need it.
__getattr__ = _lazy_getattr(__name__, ["quantized"])
