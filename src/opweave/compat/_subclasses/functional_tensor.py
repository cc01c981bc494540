"""Functionalization as a mode, under the name that PyTorch gives it."""

from opweave.func.functionalization import FunctionalTensor, FunctionalTensorMode
