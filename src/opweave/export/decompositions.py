"""Which operators a trace replaces with others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.autograd.function import Function
from opweave.core import pytree
from opweave.core.dispatch.arguments import split_arguments
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.keys import Key
from opweave.core.symbolic import ShapeEnv, Symbolic
from opweave.core.tensor import Tensor
from opweave.operators.declare.declaration import declared

Table = Mapping[OpOverload, Callable[..., Any]]
# When training, these write to their running statistics without saying so in their schemas.
_HIDDEN_WRITERS = ("aten::batch_norm", "aten::native_batch_norm", "aten::instance_norm")


def writes_statistics(op: OpOverload, args: Sequence[Any]) -> bool:
    return op.name() in _HIDDEN_WRITERS and args[5] and args[3] is not None


class WholeCall:
    """The target of a node for a call of an `autograd.Function`, with its fixed arguments."""

    def __init__(self, function: type[Function], args: Sequence[Any]) -> None:
        self.function, self.__name__ = function, function.__name__
        leaves, self._spec = pytree.tree_flatten(tuple(args))
        self._fixed = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor | Symbolic)}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.function)

    def arguments(self, operands: Sequence[Any]) -> Any:
        """The function's arguments, from the node's."""
        given, places = iter(operands), range(self._spec.num_leaves)
        return self._spec.unflatten(
            self._fixed[i] if i in self._fixed else next(given) for i in places
        )

    def __call__(self, *operands: Any) -> tuple[Any, ...]:
        return tuple(pytree.tree_leaves(self.function.apply(*self.arguments(operands))))

    def describe(self, operands: Sequence[Any], env: ShapeEnv, forward: Callable[[], Any]) -> Any:
        """Tensors with the sizes and dtypes of the results. `forward` traces the function.

        `NotImplemented` asks for that trace in place of the whole call.
        """
        raise NotImplementedError


class Expansion:
    """Decides what a graph holds. This one keeps operators whole, but for those in `table`."""

    # Whether the model's tensors can't change afterwards, so that code may read small ones.
    freezes_state = False
    # Whether the caller gets what the model writes as outputs, and puts those in place itself.
    has_only_outputs = False

    def __init__(self, table: Table | None = None) -> None:
        self.table = table or {}

    def expand(self, op: OpOverload, args: Sequence[Any]) -> Any:
        """Carry out a call by calling other operators, or return `NotImplemented` to keep it."""
        if rule := self.table.get(op):
            positional, keywords = split_arguments(op._schema, args)
            return rule(*positional, **keywords)
        return op.declaration.body(*args) if writes_statistics(op, args) else NotImplemented

    def whole(self, function: type[Function], args: Sequence[Any]) -> WholeCall | None:
        """What to record for a call of a function, or None to trace its `forward`."""
        return None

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
