"""Preparing models for quantization."""

from opweave.ao.quantization.dynamic import (
    default_dynamic_qconfig,
    float16_dynamic_qconfig,
    per_channel_dynamic_qconfig,
    quantize_dynamic,
)
from opweave.ao.quantization.stubs import DeQuantStub, QuantStub

__all__ = [
    "DeQuantStub",
    "QuantStub",
    "default_dynamic_qconfig",
    "float16_dynamic_qconfig",
    "per_channel_dynamic_qconfig",
    "quantize_dynamic",
]
