"""Repeats a compiled call eagerly, for gradients that its backward graph does not give.

Those are the ones that can be differentiated again, and those between its outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from opweave.amp.autocast_mode import current_autocast
from opweave.autograd.engine import current_pass, queue_callback
from opweave.autograd.grad_mode import enable_grad
from opweave.autograd.gradients import grad
from opweave.autograd.nodes import NO_EDGE, Gradients, Node, edge_of
from opweave.compiler.relays import Point, Visit
from opweave.compiler.tracing import Trace
from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.generator import default_generator
from opweave.core.state import is_grad_enabled, state
from opweave.core.tensor import Tensor
from opweave.native.locks import cached_property


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"this compiled graph can't be repeated, as {reason}: call it without compile to use "
        "create_graph=True, or to see the gradient of an output that others were computed from"
    )


class Repeatability:
    """What a second run of a trace's graph has to heed."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        calls = [node for node in trace.forward.graph.nodes if node.op == "call_function"]
        self.acting = [node for node in calls if node.is_impure()]

    @cached_property
    def obstacle(self) -> str | None:
        trace, graph = self.trace, self.trace.forward.graph
        for node in self.acting:
            if getattr(node.target, "declaration", None) is None:
                return f"{node.target} has effects"
            names = (each.name for each in node.target._schema.arguments)
            if dict(zip(names, node.args, strict=False), **node.kwargs).get("generator"):
                return "it draws from a generator of its own"
        placeholders = graph.find_nodes(op="placeholder")
        changed = {placeholders[position] for position in trace.written}
        for node in graph.nodes:
            if node.op != "output" and not changed.isdisjoint(node.all_input_nodes):
                changed.add(node)
        results = next(reversed(graph.nodes)).args[0]
        if any(results[position] in changed for position in trace.differentiable):
            return "it overwrites an input that its results depend on"
        return None


class Replay:
    """One call: its inputs, and the state that it began in."""

    def __init__(self, facts: Repeatability, args: Sequence[Any]) -> None:
        self._facts, self._args, self._autocast = facts, args, current_autocast()
        self._versions = [getattr(each, "_version", None) for each in args]
        self._generator = default_generator.get_state() if facts.acting else None

    def _inputs(self) -> list[Any]:
        trace, args = self._facts.trace, list(self._args)
        if self._facts.obstacle is not None:
            raise _refusal(self._facts.obstacle)
        for position, (each, version) in enumerate(zip(args, self._versions, strict=True)):
            if position in trace.written:
                args[position] = each.clone()
            elif getattr(each, "_version", None) != version:
                raise _refusal("one of its inputs has since been modified in place")
            elif position in trace.trained:
                # One input may have come from another, and that path is not this node's.
                args[position] = aten.alias(each)
        return args

    def _points(self, args: Sequence[Any]) -> dict[Point, Any]:
        trace, position, keys = self._facts.trace, default_generator.get_state(), state.keys
        try:
            default_generator.set_state(position if self._generator is None else self._generator)
            with self._autocast:
                leaves = pytree.tree_flatten(trace.original.forward(*args))[0]
        finally:
            default_generator.set_state(position)
            state.keys = keys
        points = {}
        for place, (output, leaf) in enumerate(zip(trace.outputs, leaves, strict=True)):
            if output.window is not None:
                points[Point(True, place)] = leaf
            if not output.is_input:
                points[Point(False, output.position)] = leaf._base if output.window else leaf
        return points

    def _repeated(self, call: Node) -> _Repeat:
        """The nodes of one pass share it."""
        notes = current_pass().notes
        if self not in notes:
            with enable_grad():
                oldest, args = Node(())._sequence, self._inputs()
                notes[self] = _Repeat(call, oldest, args, self._points(args))
        repeat: _Repeat = notes[self]
        return repeat

    def gradients(self, call: Node, given: Gradients) -> Gradients:
        """Those of the trained inputs, from those of the results."""
        repeat = self._repeated(call)
        return repeat.gradients([repeat.args[i] for i in self._facts.trace.trained], given, ())

    def arriving_at(
        self, call: Node, wanted: Sequence[Point], given: Gradients
    ) -> dict[Point, Tensor]:
        """What reaches some points from the results above them, past none of the other points."""
        repeat = self._repeated(call)
        repeat.gradients([repeat.points[point] for point in wanted], given, wanted)
        return repeat.taken


class _Repeat:
    """A second run of a call, for one backward pass."""

    def __init__(self, call: Node, oldest: int, args: list[Any], points: dict[Point, Any]) -> None:
        self._call, self._visit, self.args, self.points = call, Visit.of(call), args, points
        self._oldest = oldest  # no node of this run has a lower sequence number
        self.taken: dict[Point, Tensor] = {}
        self._made: list[Tensor | None] = []
        if is_grad_enabled():
            queue_callback(self._rejoin)

    def _take(self, point: Point, gradient: Tensor) -> Tensor:
        self.taken[point] = gradient
        return aten.zeros_like(gradient)

    @staticmethod
    def _pin(total: Tensor | None, gradient: Tensor) -> Tensor:
        return aten.zeros_like(gradient) if total is None else total

    def gradients(
        self, targets: Sequence[Tensor], given: Gradients, stops: Sequence[Point]
    ) -> Gradients:
        """What reaches one of the `stops` is `taken`, and goes no further."""
        hooks = {point: partial(self._take, point) for point in stops}
        # Nothing may reach a completed point twice. A view has sent its share on to its base.
        for point in self._visit.completed:
            hooks[point] = partial(self._pin, None if point.is_view else given[point.position])
        seeds = {Point(False, i): seed for i, seed in enumerate(given) if seed is not None}
        with ExitStack() as handles:
            for point, hook in hooks.items():
                handles.callback(self.points[point].register_hook(hook).remove)
            found: Gradients = grad(
                [self.points[point] for point in seeds],
                targets,
                list(seeds.values()),
                retain_graph=True,
                create_graph=is_grad_enabled(),
                allow_unused=True,
            )
        self._made += found if is_grad_enabled() else ()
        return found

    def _rejoin(self) -> None:
        """Send the gradients' own gradients through the caller's outputs, as eager mode does."""
        results = (point for point in self.points if not point.is_view)
        edges = {point: (self._call, point.position) for point in results} | self._visit.edges
        moves = {edge_of(self.points[point]): edge for point, edge in edges.items()}
        moves.pop(NO_EDGE, None)
        seen, stack = set[Node](), [edge_of(x)[0] for x in (*self._made, *self.taken.values())]
        while stack:
            node = stack.pop()
            if node is not None and node._sequence >= self._oldest and node not in seen:
                seen.add(node)
                node.next_functions = tuple([moves.get(x, x) for x in node.next_functions])
                stack += [following for following, _ in node.next_functions]
