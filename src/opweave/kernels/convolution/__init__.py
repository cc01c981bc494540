"""Convolution in one to three dimensions, its transpose and its weight gradient."""

from opweave.kernels.convolution.arrays import convolve, convolve_transposed, weight_gradient

__all__ = ["convolve", "convolve_transposed", "weight_gradient"]
