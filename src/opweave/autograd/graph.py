"""The public parts of the backward graph."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from opweave.autograd.engine import current_pass
from opweave.autograd.nodes import GradientEdge, Node, edge_of
from opweave.autograd.saved import save_on_cpu, saved_tensors_hooks
from opweave.core.handles import RemovableHandle
from opweave.core.tensor import Tensor, note_write

__all__ = [
    "GradientEdge",
    "Node",
    "get_gradient_edge",
    "increment_version",
    "register_multi_grad_hook",
    "save_on_cpu",
    "saved_tensors_hooks",
]


def get_gradient_edge(tensor: Tensor) -> GradientEdge:
    """The node that gets the gradient of `tensor`, and at which position."""
    node, output_nr = edge_of(tensor)
    if node is None:
        raise RuntimeError("a tensor that does not require gradients has no gradient edge")
    return GradientEdge(node, output_nr)


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Tell autograd of a write that it could not see, such as one through NumPy."""
    for each in [tensor] if isinstance(tensor, Tensor) else tensor:
        note_write(each)


class _Handles(RemovableHandle):
    def __init__(self, handles: list[RemovableHandle]) -> None:
        super().__init__({})
        self._handles = handles

    def remove(self) -> None:
        for each in self._handles:
            each.remove()


def register_multi_grad_hook(
    tensors: Sequence[Tensor], fn: Callable[[Any], object], *, mode: str = "all"
) -> RemovableHandle:
    """Call `fn(grads)` once in each backward pass, when all that `tensors` will get have come.

    With `mode="any"`, call `fn(grad)` with the first to come.
    """
    if mode not in ("all", "any"):
        raise ValueError(f"mode is 'all' or 'any', not {mode!r}")
    places = [index for index, each in enumerate(tensors) if each.requires_grad]
    # Weakly, since the nodes hold the hooks. A leaf's node is made anew for each graph.
    sources = {i: weakref.ref(tensors[i].grad_fn or tensors[i]) for i in places}
    count, token = len(tensors), object()

    def will_come(index: int) -> bool:
        node = source if isinstance(source := sources[index](), Node) else edge_of(source)[0]
        return node is not None and current_pass().reaches(node)

    def report(grads: dict[int, Tensor]) -> None:
        if grads:
            found = [grads.pop(index, None) for index in range(count)]
            fn(found)

    def collect(index: int, grad: Tensor) -> None:
        running = current_pass()
        if is_first := token not in running.notes:
            running.notes[token] = ({}, sum(map(will_come, places)))
        grads, expected = running.notes[token]
        if mode == "any":
            if is_first:
                fn(grad)
            return
        if is_first:  # in case one of them is reached by no gradient after all
            running.callbacks.append(partial(report, grads))
        grads[index] = grad
        if len(grads) == expected:
            report(grads)

    return _Handles([tensors[i].register_hook(partial(collect, i)) for i in places])
