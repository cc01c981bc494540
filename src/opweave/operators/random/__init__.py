"""Operators that draw from a generator."""

from opweave.operators.random import dropout, factories, fills, gamma, samplers  # noqa: F401
