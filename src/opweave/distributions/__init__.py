"""Probability distributions."""

from opweave.distributions import constraints

__all__ = ["constraints"]
