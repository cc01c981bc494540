"""Lets autograd see the gradient that passes through one output of a graph on its way from another.

One node runs the whole backward pass. Outputs that were computed from others hang from a chain of
relays above it, which as a rule only hand their gradients down. If an output below has a hook,
retains its gradient or is asked for, the relay works out what reaches it from above and sends
that too. The output's gradient is then complete, and the nodes below take it as it comes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opweave.autograd.engine import current_pass
from opweave.autograd.nodes import Edge, Gradients, Node, edge_of, set_history
from opweave.autograd.saved import freed_error
from opweave.core.state import is_grad_enabled
from opweave.core.tensor import Tensor


class Point(NamedTuple):
    """A result of the forward graph, or else an output that is made afterwards as a view."""

    is_view: bool
    position: int


class Tier(NamedTuple):
    """Results that don't depend on each other, and the points next below, on which they may."""

    results: list[int]
    below: list[Point]


def find_tiers(points: Mapping[Point, Tensor]) -> list[Tier]:
    """From the autograd graph of a trace. The results that depend on no point are in no tier."""
    edges = {point: edge_of(tensor) for point, tensor in points.items()}
    marked = {edge: point for point, edge in reversed(edges.items())}
    nodes, stack = set[Node](), [node for node, _ in marked]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [following for following, _ in node.next_functions]
    depths: dict[Node | None, int] = {None: 0}  # the most points on any path down from a node
    for node in sorted(nodes, key=lambda each: each._sequence):
        following = node.next_functions
        depths[node] = max((depths[edge[0]] + (edge in marked) for edge in following), default=0)
    by_depth: dict[int, list[Point]] = {}
    for edge, point in reversed(marked.items()):
        by_depth.setdefault(depths[edge[0]], []).append(point)
    tiers, below = list[Tier](), list[Point]()
    for depth, level in sorted(by_depth.items()):
        if depth and (results := [point.position for point in level if not point.is_view]):
            tiers.append(Tier(results, below))
            below = []
        below += level
    return tiers


def find_parents(points: Mapping[Point, Tensor]) -> dict[int, int]:
    """For each output that was made as a view of another such output, that one's position."""
    marked = {edge_of(tensor): point for point, tensor in reversed(list(points.items()))}
    parents = {}
    for point, tensor in points.items():
        node = tensor.grad_fn if point.is_view else None
        while node is not None and node.next_functions:
            if (below := marked.get(edge := node.next_functions[0])) is None:
                node = edge[0]
                continue
            if below.is_view:
                parents[point.position] = below.position
            break
    return parents


def _is_watched(edge: Edge) -> bool:
    node, index = edge
    hooks = node and node._hooks
    if hooks and (hooks.of_results.get(index) or index in hooks.retaining or hooks.before):
        return True
    return edge in current_pass().targets


class Visit:
    """What the running backward pass has learned of one call."""

    def __init__(self) -> None:
        self.completed: set[Point] = set()  # the points whose gradients it has had in full
        self.edges: dict[Point, Edge] = {}  # of those that it met above the call's own node

    @staticmethod
    def of(call: Node) -> Visit:
        visit: Visit = current_pass().notes.setdefault(call, Visit())
        return visit


class CompiledOutputBackward(Node):
    """The relay of one tier. Like `call`, it takes the gradients of results by their positions."""

    def __init__(
        self, call: Any, lower: Node, passed: Sequence[int], below: Mapping[Point, Edge]
    ) -> None:
        super().__init__((*[(lower, position) for position in passed], *below.values()))
        self._call, self._lower, self._passed, self._below = call, lower, passed, below
        self._results = list(call._results)

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        found, visit = dict[Point, Tensor](), Visit.of(self._call)
        relay: Node = self
        while is_grad_enabled() and isinstance(relay, CompiledOutputBackward):
            own = {Point(False, position): (relay, position) for position in relay._passed}
            visit.edges |= {**own, **relay._below}
            relay = relay._lower
        if watched := [point for point, edge in self._below.items() if _is_watched(edge)]:
            if self._call._held is None:
                raise freed_error(self._call)
            found = self._call._held.arriving_at(self._call, watched, grads)
            visit.completed.update(watched)
        return [*[grads[position] for position in self._passed], *map(found.get, self._below)]


def hang_from_relays(
    call: Node, tiers: Sequence[Tier], results: Sequence[Tensor], view_at: Callable[[int], Tensor]
) -> None:
    """Move the results of `tiers` from `call`. `view_at` makes the output at a position."""
    lower, passed = call, [position for tier in tiers for position in tier.results]
    for tier in tiers:
        below = {
            point: edge_of(view_at(point.position) if point.is_view else results[point.position])
            for point in tier.below
        }
        lower = CompiledOutputBackward(call, lower, passed, below)
        for position in tier.results:
            set_history(results[position], lower, position)
        passed = passed[len(tier.results) :]
