"""Calls of the user's code that become nodes: custom operators and `allow_in_graph` functions.

They run with the graph: after the guards have read Python's state, and before the trace's writes
to it are replayed. So one that shares state with the traced code is left out of the graph.
"""

from __future__ import annotations

from typing import Any

from opweave.capture.attributes import Attributes
from opweave.capture.errors import Break
from opweave.capture.hazards import memory_of
from opweave.capture.reach import Reach, Snapshot
from opweave.capture.values import name_of
from opweave.core.tensor import Tensor, memory_id


class ForeignCalls(Attributes):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Instructions of the frames that a break could resume, which leaves out nested calls.
        self.steps = 0
        # One for each `ContextVar.set` that has not been undone.
        self.tokens: list[Any] = []
        # Each function that is a node, with its reach and its first step.
        self._foreign: dict[int, tuple[Any, Reach, int]] = {}

    def operand(self, value: Any) -> Any:
        raise NotImplementedError

    def _reach(self, function: Any) -> Reach:
        known = self._foreign.get(id(function))
        return Reach(function) if known is None else known[1]

    def _has_written_in(self, reach: Reach) -> bool:
        """Whether a function could notice that the trace's writes are still to be made."""
        is_seen = any(reach.sees(*effect[1:3]) for effect in self.effects)
        return is_seen or any(reach.sees(token.var) for token in self.tokens)

    def is_entangled(self, function: Any) -> bool:
        """Whether a function's Python has to be followed, for its result or for its effects."""
        reach = self._reach(function)
        return reach.has_effects or bool(reach.tensors) or self._has_written_in(reach)

    def call_foreign(self, function: Any, args: Any, kwargs: Any, is_traced_through: bool) -> Any:
        """Record a call. A backend that traces through the function never calls it again."""
        reach, name = self._reach(function), name_of(function)
        is_first = id(function) not in self._foreign
        self._foreign.setdefault(id(function), (function, reach, self.steps))
        # A later call may write to another object, so where a break is allowed, any state counts.
        is_doubtful = bool(reach.objects) and not (self.fullgraph or is_traced_through)
        if self._has_written_in(reach) or (is_doubtful and (self.effects or self.tokens)):
            raise Break(f"{name} may read Python state that the graph has changed")
        has_effects = is_traced_through and reach.has_effects
        if has_effects and not self.fullgraph:
            raise Break(f"{name} may change Python state")
        self.recorder.watcher.is_opaque = True
        result = self.record(function, args, kwargs)
        if is_traced_through and is_first:
            is_unchanged = Snapshot(Reach(function) if has_effects else reach)
            if has_effects:  # It may only have filled a cache.
                self.recorder.run(function, self.operand(tuple(args)), self.operand(kwargs))
                if not is_unchanged():
                    raise Break(f"{name} changes Python state")
            test = f"{self.guards.constant(is_unchanged)}()"
            self.guards.require(test, f"what {name} reads is the same")
        return result

    def check_sharing(self) -> None:
        """No node may change what the trace read, nor read a tensor that the graph writes to."""
        inputs = [pair for pair in self.stand_ins.values() if isinstance(pair[0], Tensor)]
        for function, reach, step in self._foreign.values():
            held = set(map(memory_id, reach.tensors))
            shared = [fake for fake, handle in inputs if memory_id(handle.value) in held]
            if (
                reach.may_change(self.handles, self.names)
                or (shared and reach.changes_objects)
                or any(memory_of(each) in self.recorder.watcher.written for each in shared)
            ):
                raise Break(f"{name_of(function)} shares state with the traced code", step=step)
