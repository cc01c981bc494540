"""`torch._utils`: the functions that PyTorch's plain pickles of tensors call."""

from opweave.nn.parameter import _rebuild_parameter, _rebuild_parameter_with_state
from opweave.operators.pickling import (
    _rebuild_meta_tensor_no_storage,
    _rebuild_tensor_v2,
    _rebuild_tensor_v3,
    _rebuild_wrapper_subclass,
)

__all__ = [
    "_rebuild_meta_tensor_no_storage",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_wrapper_subclass",
]
