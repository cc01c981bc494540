"""Flags and probes of the backends."""

from opweave.backends import mps

__all__ = ["mps"]
