"""Analyses and rewrites of graphs."""

from opweave.fx.passes import shape_prop

__all__ = ["shape_prop"]
