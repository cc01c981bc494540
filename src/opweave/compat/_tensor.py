"""`torch._tensor`: where PyTorch's plain pickles look for `Tensor` and its subclasses' recipe."""

from opweave.core.tensor import Tensor
from opweave.operators.pickling import _rebuild_from_type_v2

__all__ = ["Tensor", "_rebuild_from_type_v2"]
