"""The class by which libraries recognize a compiled module."""

from opweave.compiler.modules import OptimizedModule

__all__ = ["OptimizedModule"]
