"""Layers, and the `Module` that models are built from."""

from opweave.nn import attention, functional, init, modules, parallel, parameter, utils
from opweave.nn.modules import *  # noqa: F403
from opweave.nn.parallel import DataParallel
from opweave.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter
