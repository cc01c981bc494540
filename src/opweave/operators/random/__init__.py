"""Operators that draw from a generator."""

from opweave.operators.random import dropout, factories, fills, samplers  # noqa: F401
