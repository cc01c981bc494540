"""Nodes that compute symbolic numbers from the sizes and results that a graph has."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from opweave.core import symbolic
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import Expr, ShapeEnv, Symbol, Symbolic, SymBool, Term
from opweave.core.tensor import Tensor
from opweave.fx.graph import Graph
from opweave.fx.node import Node

# The others are the same in `symbolic.OPERATIONS`. These must take two operands, and stay symbolic.
_FUNCTIONS: dict[str, Callable[..., Any]] = symbolic.OPERATIONS | {
    "add": operator.add,
    "mul": operator.mul,
    "max": symbolic.sym_max,
    "min": symbolic.sym_min,
    "and": operator.and_,
    "or": operator.or_,
    "abs": operator.abs,
    "sqrt": symbolic.sym_sqrt,
    "float": symbolic.sym_float,
    "trunc": math.trunc,
    "not": symbolic.sym_not,
    "ite": symbolic.sym_ite,
}
_CHAINED = ("add", "mul", "max", "min", "and", "or")


class SizeNodes:
    """Makes each expression's node once, when an operator first takes it as an argument.

    So arithmetic on sizes that the traced code only compares, or that cancels, leaves no trace.
    """

    def __init__(self, graph: Graph, outside: Callable[[Symbolic], Node]) -> None:
        self.graph, self.outside = graph, outside
        self._nodes: dict[Expr, Node] = {}
        # For an expression that can be read from a node: the node, and the call that reads it.
        self._sources: dict[Expr, tuple[Node, Any, tuple[Any, ...]]] = {}

    def _is_new(self, term: Term) -> bool:
        return any(
            s not in self._sources and s not in self._nodes for s in symbolic.free_symbols(term)
        )

    def note_tensor(self, tensor: Tensor, node: Node) -> None:
        for reader, values in (("sym_size", tensor._shape), ("sym_stride", tensor._strides or ())):
            for dim, value in enumerate(values):
                if isinstance(value, Symbolic) and self._is_new(term := value.node.expr):
                    assert isinstance(term, Expr)
                    self._sources.setdefault(term, (node, getattr(aten, reader).int, (dim,)))

    def note_number(self, value: Symbolic, node: Node) -> None:
        if isinstance(term := value.node.expr, Expr):
            self._nodes.setdefault(term, node)
            node.meta["term"] = term
            if isinstance(value, SymBool) and node.op != "placeholder" and self._is_new(term):
                # A truth value from a tensor is a symbol that is 1 or 0.
                for symbol in term.free_symbols:
                    self._sources.setdefault(symbol, (node, symbolic.sym_ite, (1, 0)))

    def node_for(self, value: Symbolic) -> Any:
        """The node with this value, or a plain number if the value is fixed."""
        return self.of_term(value.node.expr, value.node.shape_env)

    def of_term(self, term: Term, env: ShapeEnv) -> Any:
        if not isinstance(term, Expr):
            return term
        if term not in self._nodes:
            if term in self._sources:
                node = self._read(*self._sources[term])
            elif isinstance(term, Symbol):
                node = self.outside(env.wrap(term))
            else:
                node = self._compute(term, env)
            # `val` is simplified by all that the trace assumes, so a check needs the term itself.
            node.meta.update(val=env.wrap(term), term=term)
            self._nodes[term] = node
        return self._nodes[term]

    def _read(self, source: Node, reader: Any, args: tuple[Any, ...]) -> Node:
        # Right after its source, since a later write may change that tensor's sizes.
        place = source
        while place.next.op == "placeholder":
            place = place.next
        with self.graph.inserting_after(place):
            return self.graph.call_function(reader, (source, *args))

    def _compute(self, term: Expr, env: ShapeEnv) -> Node:
        function, operands = _FUNCTIONS[term.op], [self.of_term(each, env) for each in term.args]
        if term.op not in _CHAINED:
            return self.graph.call_function(function, operands)

        def join(left: Any, right: Any) -> Node:
            node = self.graph.call_function(function, (left, right))
            values = (each.meta["val"] if isinstance(each, Node) else each for each in node.args)
            node.meta["val"] = function(*values)
            return node

        return functools.reduce(join, operands)
