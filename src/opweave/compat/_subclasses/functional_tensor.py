"""Functionalization as a mode, under the name that PyTorch gives it."""

from opweave.func.functional_mode import FunctionalTensorMode
from opweave.func.functionalization import FunctionalTensor
