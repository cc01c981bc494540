"""Layers for quantized models."""

from opweave.ao.nn import quantized
