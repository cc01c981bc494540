"""Models that compute with quantized tensors."""

from opweave.ao import nn

__all__ = ["nn"]
