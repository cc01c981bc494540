"""Passing between the compiler's `Ref`s and real tensors."""

from __future__ import annotations

from typing import Any

from opweave.compiler.ir import Ref, same_layout, span
from opweave.core.dispatch.signs import resolved
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor, on_storage, version_cell
from opweave.kernels.elementwise import copy


def tensor_at(base: Tensor, ref: Ref, start: int = 0) -> Tensor:
    """What `ref` shows of a buffer that lies `start` bytes after the first element of `base`."""
    start += ref.offset
    if not start and (base._dtype, base._shape, base.stride()) == ref[1:4]:
        return base
    offset = (base._offset * base._dtype.itemsize + start) // ref.dtype.itemsize
    tensor = on_storage(base.untyped_storage(), ref.dtype, ref.shape, ref.strides, offset)
    tensor._version_cell = version_cell(base)
    return tensor


def conformed(tensor: Any, ref: Ref) -> Tensor:
    """`tensor`, or a copy of it, laid out as `ref` says. Native code relies on that."""
    if isinstance(tensor, Tensor) and tensor._array is None:
        tensor = resolved(tensor)
    is_data = isinstance(tensor, Tensor) and tensor._array is not None
    if not is_data or tensor._shape != ref.shape or tensor._dtype is not ref.dtype:
        found = f"{tensor._dtype} of size {list(tensor._shape)}" if is_data else repr(tensor)
        raise RuntimeError(
            f"the graph was compiled for {ref.dtype} of size {list(ref.shape)} here, "
            f"but got {found}"
        )
    if same_layout(ref.shape, tensor.stride(), ref.strides):
        return tensor
    storage = UntypedStorage(span(ref.shape, ref.strides) * ref.dtype.itemsize)
    result = on_storage(storage, ref.dtype, ref.shape, ref.strides, 0)
    copy(result._array, tensor._array)
    return result
