"""The programs of one graph: a few, each of which serves many sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.capture.guards import Check
from opweave.compiler.program import below_autograd
from opweave.compiler.sizes import Sizes
from opweave.compiler.tracing import Pass
from opweave.compiler.varying import Numbers, Variation
from opweave.core.collector import collector_paused
from opweave.core.symbolic import Symbol
from opweave.native.locks import renewed_lock

# Gives a callable for a graph at given sizes, and for inputs like the given ones. If the sizes have
# a `variation`, the callable gets its `Numbers` after those inputs.
Specialise = Callable[[Pass, Sizes, Sequence[Any]], Callable[..., Any]]
# A callable, and what to give it after the graph's inputs.
Plan = tuple[Callable[..., Any], tuple[Numbers, ...]]

_MOST_PROGRAMS = 64


class Plans:
    def __init__(self, graph: Pass, symbols: Sequence[Symbol], specialise: Specialise) -> None:
        self._graph, self._symbols, self._specialise = graph, symbols, specialise
        # Each with its check, if the graph has symbols.
        self.programs: list[tuple[Callable[..., Any], Check | None]] = []
        self.latest: Callable[..., Any] | None = None
        self._lock = renewed_lock()

    def find(self, values: tuple[Any, ...]) -> Plan | None:
        """The plan for these values of the symbols, if there is one."""
        for run, check in self.programs:
            if check is None:
                self.latest = run
                return run, ()
            if type(found := check.run(values)) is tuple:
                self.latest = run
                return run, (Numbers(values, found),)
        return None

    def make(self, values: tuple[Any, ...], args: Sequence[Any]) -> Plan:
        with self._lock, collector_paused(), below_autograd():
            if (plan := self.find(values)) is not None:
                return plan
            bindings = dict(zip(self._symbols, values, strict=True))
            variation = Variation(bindings) if bindings else None
            run = self._specialise(self._graph, Sizes(bindings, variation), args)
            program = run, variation.finish() if variation else None
            self.programs = [program, *self.programs[:_MOST_PROGRAMS]]
            plan = self.find(values)
            assert plan is not None
            return plan


def plan_later(graph: Pass, sizes: Sizes, specialise: Specialise) -> Callable[..., Any]:
    """An alternative to a program that was planned with `sizes`, planned when first called."""
    plans, fixed = Plans(graph, list(sizes.bindings), specialise), tuple(sizes.bindings.values())

    def run(*inputs: Any) -> Any:
        values, args = (inputs[-1].symbols, inputs[:-1]) if sizes.variation else (fixed, inputs)
        program, numbers = plans.find(values) or plans.make(values, args)
        run.kernels = program.kernels  # type: ignore[attr-defined]
        return program(*args, *numbers)

    return run
