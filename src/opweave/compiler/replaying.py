"""Gradients that can be differentiated again: for those, a compiled call is repeated eagerly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.amp.autocast_mode import current_autocast
from opweave.autograd.gradients import grad
from opweave.compiler.tracing import Trace
from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.generator import default_generator
from opweave.core.state import state
from opweave.core.tensor import Tensor
from opweave.native.locks import cached_property


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"this compiled graph can't be differentiated twice, as {reason}: call it without compile "
        "to use create_graph=True"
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

    def _results(self, args: Sequence[Any]) -> dict[int, Any]:
        trace, position, keys = self._facts.trace, default_generator.get_state(), state.keys
        try:
            default_generator.set_state(position if self._generator is None else self._generator)
            with self._autocast:
                leaves = pytree.tree_flatten(trace.original.forward(*args))[0]
        finally:
            default_generator.set_state(position)
            state.keys = keys
        return {
            output.position: leaf if output.window is None else leaf._base
            for output, leaf in zip(trace.outputs, leaves, strict=True)
            if not output.is_input
        }

    def gradients(self, given: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Those of the trained inputs, from those of the differentiable results."""
        trace, args = self._facts.trace, self._inputs()
        results = self._results(args)
        pairs = zip(trace.differentiable, given, strict=True)
        seeds = {position: seed for position, seed in pairs if seed is not None}
        found: Sequence[Tensor | None] = grad(
            [results[position] for position in seeds],
            [args[position] for position in trace.trained],
            list(seeds.values()),
            create_graph=True,
            allow_unused=True,
        )
        return found
