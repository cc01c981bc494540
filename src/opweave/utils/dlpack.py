"""Sharing memory with other libraries through DLPack."""

from opweave.operators.dlpack import DLDeviceType, from_dlpack, to_dlpack

__all__ = ["DLDeviceType", "from_dlpack", "to_dlpack"]
