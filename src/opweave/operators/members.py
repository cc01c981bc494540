"""Small members of `Tensor` that libraries probe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.core import geometry
from opweave.core.devices import DeviceUnavailableError
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import add_method, tensor_method
from opweave.core.tensor import Tensor
from opweave.operators.creation import tensor
from opweave.operators.declare import Expose, composite

for _device in ("ipu", "maia", "mtia", "vulkan"):
    add_method(f"is_{_device}", False)


@composite("is_pinned(Tensor self, Device? device=None) -> bool", expose=Expose.METHOD)
def is_pinned(self: Tensor, device: Any) -> bool:
    return False


@tensor_method
def pin_memory(self: Tensor, device: Any = None) -> Tensor:
    """Refused: memory is pinned for an accelerator."""
    raise DeviceUnavailableError("pin_memory() needs an accelerator, and opweave runs on the CPU")


@composite("is_set_to(Tensor self, Tensor tensor) -> bool", expose=Expose.METHOD)
def is_set_to(self: Tensor, other: Tensor) -> bool:
    first, second = ((t.untyped_storage(), t._offset, t._shape, t.stride()) for t in (self, other))
    return first == second


@composite("dense_dim(Tensor self) -> int", expose=Expose.METHOD)
def dense_dim(self: Tensor) -> int:
    return self.ndim


@composite("sparse_dim(Tensor self) -> int", expose=Expose.METHOD)
def sparse_dim(self: Tensor) -> int:
    return 0


@composite(
    "to_dense(Tensor self, ScalarType? dtype=None, *, bool? masked_grad=None) -> Tensor",
    expose=Expose.METHOD,
    out=False,
)
def to_dense(self: Tensor, dtype: Any, masked_grad: bool | None) -> Tensor:
    return self.to(dtype or self._dtype)


@tensor_method
@overridable
def dim_order(self: Tensor) -> tuple[int, ...]:
    """The dimensions as they lie in memory, from outermost to innermost."""
    if self._strides is None:
        return tuple(range(self.ndim))
    strides = self.stride()
    return tuple(sorted(range(self.ndim), key=lambda d: (-strides[d], -self._shape[d])))


def _map_in_python(self: Tensor, function: Callable[..., Any], *others: Tensor) -> Tensor:
    if any(each.requires_grad for each in (self, *others)):
        raise RuntimeError("Python functions have no gradient: detach() the tensors first")
    for each in others:
        geometry.check_expands_to(each._shape, self._shape)
    if self.is_meta:
        return self
    columns = [
        np.broadcast_to(t.numpy(force=True), self._shape).ravel().tolist() for t in (self, *others)
    ]
    return self.copy_(tensor(list(map(function, *columns)), dtype=self._dtype).view(self._shape))


@tensor_method
@overridable
def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element `x` with `callable(x)`."""
    return _map_in_python(self, callable)


@tensor_method
@overridable
def map_(self: Tensor, other: Tensor, callable: Callable[[Any, Any], Any]) -> Tensor:
    """Replace each element `x` with `callable(x, y)`, where `y` is from `other`."""
    return _map_in_python(self, callable, other)


@tensor_method
def is_distributed(self: Tensor) -> bool:
    return False


@tensor_method
def xpu(self: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    return self.to("xpu")


@tensor_method
def resize(self: Tensor, *sizes: int) -> Tensor:
    """An older `reshape`, which copies all that is not contiguous."""
    return self.contiguous().view(*sizes)


@tensor_method
def resize_as(self: Tensor, tensor: Tensor) -> Tensor:
    """`resize` to the sizes of `tensor`."""
    return self.contiguous().view_as(tensor)
