"""Preparing models for quantization."""

from opweave.ao.quantization.stubs import DeQuantStub, QuantStub

__all__ = ["DeQuantStub", "QuantStub"]
