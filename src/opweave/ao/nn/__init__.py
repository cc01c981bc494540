"""Layers for quantized models."""

from opweave.ao.nn import quantized

__all__ = ["quantized"]
