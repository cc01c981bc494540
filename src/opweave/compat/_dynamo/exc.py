"""The error of `fullgraph=True`."""

from opweave.capture.errors import Unsupported

__all__ = ["Unsupported"]
