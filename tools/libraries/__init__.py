"""Compares libraries that are built on PyTorch, under it and under opweave: `make libraries`."""
