"""The older name of `ao.nn.quantized.dynamic`."""

from opweave.ao.nn.quantized.dynamic import Linear

__all__ = ["Linear"]
