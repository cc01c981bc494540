"""Matrix products. `tile`, `packing` and `scheduling` are parts for other kernels to build on."""

from opweave.kernels.matmul.product import DTYPE_NAMES, matmul

__all__ = ["DTYPE_NAMES", "matmul"]
