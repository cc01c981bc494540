"""Repeats a compiled call eagerly, for gradients that its backward graph does not give.

Those are the ones that can be differentiated again, and those between its outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from opweave.amp.autocast_mode import current_autocast
from opweave.autograd.engine import current_pass
from opweave.autograd.grad_mode import enable_grad
from opweave.autograd.gradients import grad
from opweave.autograd.nodes import Gradients
from opweave.compiler.relays import Point
from opweave.compiler.tracing import Trace
from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.generator import default_generator
from opweave.core.state import is_grad_enabled, state
from opweave.core.tensor import Tensor
from opweave.native.locks import cached_property

Hook = Callable[[Tensor], Tensor]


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

    def _repeated(self) -> tuple[list[Any], dict[Point, Any]]:
        """The inputs and points of a second run, which the nodes of one pass share."""
        notes = current_pass().notes
        if self not in notes:
            with enable_grad():
                args = self._inputs()
                notes[self] = args, self._points(args)
        found: tuple[list[Any], dict[Point, Any]] = notes[self]
        return found

    def _differentiate(
        self, targets: Sequence[Tensor], given: Gradients, hooks: Mapping[Point, Hook]
    ) -> Gradients:
        points = self._repeated()[1]
        seeds = {Point(False, i): seed for i, seed in enumerate(given) if seed is not None}
        with ExitStack() as handles:
            for point, hook in hooks.items():
                handles.callback(points[point].register_hook(hook).remove)
            found: Gradients = grad(
                [points[point] for point in seeds],
                targets,
                list(seeds.values()),
                retain_graph=True,
                create_graph=is_grad_enabled(),
                allow_unused=True,
            )
        return found

    def gradients(self, given: Gradients, completed: Collection[Point]) -> Gradients:
        """Those of the trained inputs, from those of the results.

        What is given for a `completed` point has all that reaches it from the others already.
        """
        args, trained = self._repeated()[0], self._facts.trace.trained
        return self._differentiate([args[i] for i in trained], given, _pinning(completed, given))

    def arriving_at(
        self, wanted: Sequence[Point], given: Gradients, completed: Collection[Point]
    ) -> dict[Point, Tensor]:
        """What reaches some points from the results above them, past none of the other points."""
        points, found = self._repeated()[1], dict[Point, Tensor]()

        def take(point: Point, gradient: Tensor) -> Tensor:
            found[point] = gradient
            return aten.zeros_like(gradient)

        hooks = _pinning(completed, given) | {point: partial(take, point) for point in wanted}
        self._differentiate([points[point] for point in wanted], given, hooks)
        return found


def _pinning(completed: Collection[Point], given: Gradients) -> dict[Point, Hook]:
    """Hooks that drop what reaches points a second time. A view has sent that to its base."""

    def pin(point: Point, gradient: Tensor) -> Tensor:
        total = None if point.is_view else given[point.position]
        return aten.zeros_like(gradient) if total is None else total

    return {point: partial(pin, point) for point in completed}
