"""Models that compute with quantized tensors."""

from opweave.ao import nn, quantization

__all__ = ["nn", "quantization"]
