"""Runs the backward graph, from the newest node to the oldest, without recursion."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from opweave.autograd import anomaly
from opweave.autograd.nodes import Edge, Gradients, Hooks, Node, accumulate
from opweave.core.dispatch.namespaces import aten
from opweave.core.dtypes import dtype
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor


def _fitted(grad: Tensor, shape: Shape, element: dtype) -> Tensor:
    # Without data, sizes may be symbolic, and comparing them would pin a batch of one.
    if grad._array is None or grad._shape != shape:
        grad = grad.sum_to_size(shape)
    if grad._dtype is not element:
        grad = (aten.real(grad) if grad.is_complex() and not element.is_complex else grad).to(
            element
        )
    return grad


def _leading_to(targets: Collection[Node], roots: Iterable[Node]) -> set[Node]:
    """The nodes that must run for gradients to reach `targets`."""
    oldest = min(each._sequence for each in targets)
    seen, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in seen and node._sequence >= oldest:
            seen.add(node)
            stack += [following for following, _ in node.next_functions if following is not None]
    needed: set[Node] = set()
    for node in sorted(seen, key=lambda each: each._sequence):
        if any(each in needed or each in targets for each, _ in node.next_functions):
            needed.add(node)
    return needed


def _apply_result_hooks(hooks: Hooks, grads: list[Any], retain: bool) -> None:
    for index, table in hooks.of_results.items():
        for hook in list(table.values()):
            if grads[index] is not None and (replaced := hook(grads[index])) is not None:
                grads[index] = replaced
    for index, reference in hooks.retaining.items():
        if retain and grads[index] is not None and (tensor := reference()) is not None:
            accumulate(tensor, grads[index])


def _run_node(node: Node, grads: Gradients, needs: Sequence[bool]) -> Gradients:
    hooks = node._hooks
    for hook in list(hooks.before.values()) if hooks else ():
        grads = hook(tuple(grads)) or grads
    if all(each is None for each in grads):
        return [None] * len(needs)
    try:
        found = node._backward(grads, needs)
        if anomaly.settings.enabled:
            anomaly.check_gradients(type(node).__name__, found)
    except Exception as error:
        if node._trace is not None:
            error.add_note(f"The forward call of {type(node).__name__} was made at:\n{node._trace}")
        raise
    for hook in list(hooks.after.values()) if hooks else ():
        found = hook(tuple(found), tuple(grads)) or found
    return found


def run(
    roots: Sequence[Edge],
    grads: Gradients,
    targets: Sequence[Edge] | None,
    retain_graph: bool,
) -> dict[Edge, Tensor | None]:
    """Send `grads` back from `roots`.

    Without `targets`, every leaf accumulates its gradient. With them, only the nodes on the way
    to them run, and the gradients that arrive are returned.
    """
    target_nodes = {node for node, _ in targets or () if node is not None}
    starts = [node for node, _ in roots if node is not None]
    needed = _leading_to(target_nodes, starts) if target_nodes else None
    arrived: dict[Edge, Tensor | None] = dict.fromkeys(targets or ())
    waiting: dict[Node, list[Any]] = {}
    queue: list[tuple[int, Node]] = []

    def is_wanted(node: Node | None) -> bool:
        return node is not None and (needed is None or node in needed or node in target_nodes)

    def send(edges: Sequence[Edge], values: Gradients) -> None:
        for (node, index), grad in zip(edges, values, strict=True):
            if node is None or not is_wanted(node):
                continue
            if node not in waiting:
                waiting[node] = [None] * len(node._results)
                heapq.heappush(queue, (-node._sequence, node))
            if grad is not None and (result := node._results[index]) is not None:
                sums, fitted = waiting[node], _fitted(grad, *result)
                sums[index] = fitted if sums[index] is None else sums[index] + fitted

    send(roots, grads)
    while queue:
        _, node = heapq.heappop(queue)
        incoming = waiting.pop(node)
        if node._hooks is not None:
            _apply_result_hooks(node._hooks, incoming, retain=targets is None)
        if node in target_nodes:
            arrived.update({(node, i): g for i, g in enumerate(incoming) if (node, i) in arrived})
        if needed is None or node in needed:
            needs = [is_wanted(each) for each, _ in node.next_functions]
            send(node.next_functions, _run_node(node, incoming, needs))
            if not retain_graph:
                node._release()
    return arrived
