"""The public parts of the backward graph."""

from typing import NamedTuple

from opweave.autograd.nodes import Node, edge_of
from opweave.autograd.saved import save_on_cpu, saved_tensors_hooks
from opweave.core.tensor import Tensor, version_cell

__all__ = [
    "GradientEdge",
    "Node",
    "get_gradient_edge",
    "increment_version",
    "save_on_cpu",
    "saved_tensors_hooks",
]


class GradientEdge(NamedTuple):
    node: Node
    output_nr: int


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """The node that gets the gradient of `tensor`, and at which position."""
    node, output_nr = edge_of(tensor)
    if node is None:
        raise RuntimeError("a tensor that does not require gradients has no gradient edge")
    return GradientEdge(node, output_nr)


def increment_version(tensor: Tensor) -> None:
    """Tell autograd of a write that it could not see, such as one through NumPy."""
    version_cell(tensor)[0] += 1
