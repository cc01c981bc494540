"""Tensors kept from the forward pass for the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opweave._interrupts import atomic
from opweave.autograd.nodes import NO_EDGE, Node, edge_of
from opweave.core.dispatch.interpreters import Wrapper, surviving
from opweave.core.keys import GRAD_MODE, MAY_REQUIRE_GRAD, Key
from opweave.core.state import changed_keys, is_grad_enabled, state
from opweave.core.tensor import Tensor, autograd_state, shallow_copy, version_cell


def detached(tensor: Tensor) -> Tensor:
    """`tensor` outside the graph. Inside a transform, outside the graph of its own level only."""
    if isinstance(tensor, Wrapper):
        twin = tensor.around(tensor._inner, tensor._interpreter)
        twin._version_cell = version_cell(tensor)
        return twin
    if type(tensor) is Tensor and not state.keys & Key.Python.bit:
        return shallow_copy(tensor, Tensor)
    return tensor.detach()


class saved_tensors_hooks:
    """Inside, autograd keeps `pack_hook(tensor)`, and gets the tensor back with `unpack_hook`."""

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        state.saved_tensor_hooks += [self]

    @atomic
    def __exit__(self, *_: object) -> None:
        del state.saved_tensor_hooks[-1]


class save_on_cpu(saved_tensors_hooks):
    """Keeps saved tensors on the CPU, which is where they are anyway."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(Tensor.cpu, Tensor.cpu)


class SavedTensor:
    """A tensor and the version that it had when it was saved.

    A node's own result is kept detached, since it points to the node and would form a cycle.
    """

    __slots__ = ("kept", "cell", "version", "output_nr", "edge", "unpack_hook")

    def __init__(self, tensor: Tensor, owner: Node) -> None:
        if tensor.is_inference():
            raise RuntimeError(
                "Inference tensors cannot be saved for backward: clone the tensor, or make it "
                "under no_grad() instead of inference_mode()"
            )
        record = tensor._autograd
        self.output_nr = record.output_nr if record and record.grad_fn is owner else None
        self.cell = version_cell(tensor)
        self.version = self.cell[0]
        self.kept: Any = tensor if self.output_nr is None else detached(tensor)
        self.edge, self.unpack_hook = NO_EDGE, None
        if hooks := state.saved_tensor_hooks:
            self.edge, current = edge_of(self.kept), hooks[-1]
            del hooks[-1]
            try:
                with changed_keys(drop=GRAD_MODE):
                    self.kept, self.unpack_hook = current.pack_hook(self.kept), current.unpack_hook
            finally:
                hooks += [current]
        elif state.interpreters and isinstance(tensor, Wrapper):
            tensor._interpreter.on_save(self)

    def replace(self, copy: Tensor) -> None:
        """Keep `copy` from now on, so that the tensor itself may be overwritten."""
        self.edge = edge_of(self.kept)
        self.kept, self.cell = copy, [self.version]

    def unpack(self, owner: Node) -> Tensor:
        node, output_nr = self.edge if self.output_nr is None else (owner, self.output_nr)
        if self.unpack_hook is not None:
            tensor: Tensor = self.unpack_hook(self.kept)
        elif self.cell[0] == self.version:
            tensor = self.kept
        else:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: the {self.kept._dtype} tensor of size "
                f"{list(self.kept._shape)} that {type(owner).__name__} saved is at version "
                f"{self.cell[0]}; expected version {self.version} instead"
            )
        if (survivor := surviving(tensor)) is not tensor:
            return survivor
        if node is None or not is_grad_enabled():
            return tensor
        tensor = detached(tensor)
        record = autograd_state(tensor)
        record.requires_grad, record.grad_fn, record.output_nr = True, node, output_nr
        tensor._keys |= MAY_REQUIRE_GRAD
        return tensor


def save(value: Any, owner: Node) -> Any:
    """`value` with its tensors, also those in a list, as `SavedTensor`s."""
    if isinstance(value, Tensor):
        return SavedTensor(value, owner)
    return [save(item, owner) for item in value] if type(value) is list else value


def restore(value: Any, owner: Node) -> Any:
    if type(value) is SavedTensor:
        return value.unpack(owner)
    return [restore(item, owner) for item in value] if type(value) is list else value


def freed_error(node: Node) -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time, but the tensors that "
        f"{type(node).__name__} saved have been freed: pass retain_graph=True the first time"
    )
