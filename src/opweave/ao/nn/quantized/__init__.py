"""Layers that take or give quantized tensors, and `dynamic` ones, which take and give floats."""

from opweave.ao.nn.quantized import dynamic
from opweave.ao.nn.quantized.static import DeQuantize, Hardswish, Quantize

__all__ = ["DeQuantize", "Hardswish", "Quantize", "dynamic"]
