"""The older name of `ao.nn.quantized`."""

from opweave.ao.nn.quantized import DeQuantize, Hardswish, Quantize
from opweave.nn.quantized import dynamic

__all__ = ["DeQuantize", "Hardswish", "Quantize", "dynamic"]
