"""`torch._utils`: what PyTorch's plain pickles of tensors call, and flattening."""

from collections.abc import Sequence

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.parameter import _rebuild_parameter, _rebuild_parameter_with_state
from opweave.operators.pickling import (
    _rebuild_meta_tensor_no_storage,
    _rebuild_qtensor,
    _rebuild_tensor_v2,
    _rebuild_tensor_v3,
    _rebuild_wrapper_subclass,
)

__all__ = [
    "_rebuild_meta_tensor_no_storage",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_qtensor",
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_wrapper_subclass",
]

_rebuild_tensor = _rebuild_tensor_v2


def _flatten_dense_tensors(tensors: Sequence[Tensor]) -> Tensor:
    parts = [each.contiguous().view(-1) for each in tensors]
    return parts[0] if len(parts) == 1 else aten.cat(parts)  # Callers write through a lone one.


def _unflatten_dense_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    parts = flat.split([each.numel() for each in tensors])
    return tuple(part.view_as(like) for part, like in zip(parts, tensors, strict=True))
