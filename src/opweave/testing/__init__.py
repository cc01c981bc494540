"""Tools for tests of programs that use tensors."""

from opweave.testing.comparison import assert_close
from opweave.testing.samples import make_tensor

__all__ = ["assert_close", "make_tensor"]
