"""Which operators a trace replaces with others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.core.dispatch.arguments import split_arguments
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.keys import Key
from opweave.operators.declare.declaration import declared

Table = Mapping[OpOverload, Callable[..., Any]]
# When training, these write to their running statistics without saying so in their schemas.
_HIDDEN_WRITERS = ("aten::batch_norm", "aten::native_batch_norm", "aten::instance_norm")


class Expansion:
    """Decides what a graph holds. This one keeps operators whole, but for those in `table`."""

    # Whether the model's tensors can't change afterwards, so that code may read small ones.
    freezes_state = False

    def __init__(self, table: Table | None = None) -> None:
        self.table = table or {}

    def expand(self, op: OpOverload, args: Sequence[Any]) -> Any:
        """Carry out a call by calling other operators, or return `NotImplemented` to keep it."""
        if rule := self.table.get(op):
            positional, keywords = split_arguments(op._schema, args)
            return rule(*positional, **keywords)
        if op.name() in _HIDDEN_WRITERS and args[5] and args[3] is not None:
            return op.declaration.body(*args)
        return NotImplemented

    def describe(self, op: OpOverload, args: Sequence[Any]) -> Any:
        """The fake results of a call that is kept, or `NotImplemented` to ask the operator."""
        return NotImplemented


def default_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """The table that expands every built-in composite. Delete an entry to keep it whole."""
    table: dict[OpOverload, Callable[..., Any]] = {}
    for name in declared:
        if packet := getattr(aten, name, None):
            for op in (getattr(packet, each) for each in packet.overloads()):
                if Key.CompositeImplicitAutograd in op.kernels and not op.written:
                    table[op] = op.decompose
    return table
