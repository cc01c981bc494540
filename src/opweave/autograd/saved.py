"""Tensors kept from the forward pass for the backward pass."""

from __future__ import annotations

from typing import Any

from opweave.autograd.graph import Node
from opweave.core.keys import MAY_REQUIRE_GRAD
from opweave.core.state import is_grad_enabled
from opweave.core.tensor import Tensor, autograd_state, shallow_copy, version_cell


def _detached(tensor: Tensor) -> Tensor:
    return shallow_copy(tensor, Tensor) if type(tensor) is Tensor else tensor.detach()


class SavedTensor:
    """A tensor and the version that it had when it was saved.

    A node's own result is kept detached, since it points to the node and would form a cycle.
    """

    __slots__ = ("tensor", "cell", "version", "output_nr")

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
        self.tensor = tensor if self.output_nr is None else _detached(tensor)

    def unpack(self, owner: Node) -> Tensor:
        if self.cell[0] != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: the {self.tensor._dtype} tensor of size "
                f"{list(self.tensor._shape)} that {owner.name()} saved is at version "
                f"{self.cell[0]}; expected version {self.version} instead"
            )
        if self.output_nr is None or not is_grad_enabled():
            return self.tensor
        result = _detached(self.tensor)
        record = autograd_state(result)
        record.requires_grad, record.grad_fn, record.output_nr = True, owner, self.output_nr
        result._keys |= MAY_REQUIRE_GRAD
        return result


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
        f"Trying to backward through the graph a second time, but the tensors that {node.name()} "
        "saved have been freed: pass retain_graph=True the first time"
    )
