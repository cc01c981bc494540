"""The members of `Tensor` that concern autograd."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from opweave.autograd import gradients
from opweave.autograd.nodes import Hooks, Node, edge_of, grad_fn_of
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import add_method, tensor_method, tensor_property
from opweave.core.handles import RemovableHandle
from opweave.core.keys import MAY_REQUIRE_GRAD
from opweave.core.tensor import Tensor, autograd_state, take_data


def _get_grad(self: Tensor) -> Tensor | None:
    return None if self._autograd is None else self._autograd.grad


def _get_grad_or_warn(self: Tensor) -> Tensor | None:
    if (record := self._autograd) is None:
        return None
    if record.grad is None and record.grad_fn is not None and not self.retains_grad:
        warnings.warn(
            "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed, and "
            "backward() doesn't fill it: call retain_grad() on this tensor, or read the leaf's",
            stacklevel=2,
        )
    return record.grad


def _set_grad(self: Tensor, value: Tensor | None = None) -> None:
    if value is not None:
        if not isinstance(value, Tensor):
            raise TypeError(f"grad must be a Tensor or None, not {type(value).__name__}")
        if value is self:
            raise RuntimeError("a tensor can't be its own grad")
        if (value._shape, value._dtype, value.device) != (self._shape, self._dtype, self.device):
            raise RuntimeError(
                f"a gradient of {value.dtype} and {value.shape} on {value.device} doesn't fit a "
                f"tensor of {self.dtype} and {self.shape} on {self.device}"
            )
    autograd_state(self).grad = value


def _get_data(self: Tensor) -> Tensor:
    """The same memory, outside the graph. Autograd does not notice writes to it."""
    data = self.detach()
    data._version_cell = None
    return data


def _set_data(self: Tensor, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"data must be a Tensor, not {type(value).__name__}")
    if self.requires_grad and value._dtype.kind not in "fc":
        raise RuntimeError(f"a tensor that requires grad can't take data of {value.dtype}")
    if self.is_leaf:
        self._base = None
    take_data(self, value)


add_method("grad", property(_get_grad_or_warn, _set_grad, _set_grad))
add_method("_grad", property(_get_grad, _set_grad, _set_grad))
add_method("data", property(_get_data, _set_data))


@tensor_property
def grad_fn(self: Tensor) -> Node | None:
    return grad_fn_of(self)


@tensor_property
def output_nr(self: Tensor) -> int:
    return edge_of(self)[1]


@tensor_method
@overridable
def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add the gradient of this tensor to the `grad` of the leaves that it came from."""
    gradients.backward(self, gradient, retain_graph, create_graph, inputs=inputs)


@tensor_method
def detach_(self: Tensor) -> Tensor:
    """Cut this tensor out of the graph, leaving it a leaf that does not require grad."""
    if self._base is not None:
        raise RuntimeError("Can't detach views in-place. Use detach() instead.")
    self._keys &= ~MAY_REQUIRE_GRAD
    if (record := self._autograd) is not None:
        record.requires_grad, record.grad_fn, record.output_nr = False, None, 0
    return self


def _hooks_of(tensor: Tensor, action: str) -> tuple[Hooks, int]:
    node, index = edge_of(tensor)
    if node is None:
        raise RuntimeError(f"cannot {action} on a tensor that doesn't require gradient")
    return node._hook_tables(), index


@tensor_method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(grad)` whenever this tensor's gradient is computed; it may return another."""
    hooks, index = _hooks_of(self, "register a hook")
    return RemovableHandle.add(hooks.of_results.setdefault(index, {}), hook)


@tensor_method
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook(tensor)` after `backward` has added to this leaf's `grad`."""
    if not self.is_leaf:
        raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
    leaf = weakref.ref(self)

    def after(*grads: Any) -> None:
        hook(leaf())  # type: ignore[arg-type]

    return RemovableHandle.add(_hooks_of(self, "register a hook")[0].after, after)


@tensor_method
def retain_grad(self: Tensor) -> None:
    """Have `backward` fill this tensor's `grad` even though it is not a leaf."""
    hooks, index = _hooks_of(self, "retain_grad")
    if not self.is_leaf:
        hooks.retaining[index] = weakref.ref(self)


@tensor_property
def retains_grad(self: Tensor) -> bool:
    node = grad_fn_of(self)
    return node is not None and self.output_nr in node._hook_tables().retaining
