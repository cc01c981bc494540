"""What a file checks as it runs: the sizes of its inputs, and the model's assertions on data."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from math import inf, prod
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import typical
from opweave.core.symbolic import Expr, ShapeEnv, Symbol, Term, fold, sym_ite
from opweave.core.symbolic.algebra import apply
from opweave.core.symbolic.expr import kind_of
from opweave.export.joining import Trace
from opweave.fx.node import Node
from opweave.onnx.builder import Builder, Scope
from opweave.onnx.values import Complex, Value

_KINDS = {int: dtypes.int64, float: dtypes.float64, bool: dtypes.bool}
_LONGEST_MESSAGE = 300

# A truth value, and what to say if any of it is false.
Assertion = tuple[Value, str]


def _computed(graph: Builder, term: Term, read: Callable[[Symbol], Value]) -> Value:
    """The term as it is written. The builder would simplify it by assuming that it holds."""
    value: Value = graph.tensor(fold(term, read, graph._computed), _KINDS[kind_of(term)])
    return value


def _conditions(trace: Trace) -> list[Term]:
    conditions: list[Term] = []
    for symbol, (low, high) in trace.sizes.declared.ranges.items():
        conditions += [apply("ge", symbol, low)] * (low > 0)
        conditions += [apply("le", symbol, high)] if high < inf else []
    return conditions + [each.expr for each in trace.requirements()]


def on_sizes(graph: Builder, trace: Trace, inputs: Mapping[int, Value]) -> list[Assertion]:
    """That the inputs, given by their place among the leaves, have sizes that the graph holds for.

    A runtime compares static sizes itself, but not axes that share a label.
    """
    sizes, starts = trace.sizes, dict[int, int]()
    for leaf in dict.fromkeys(leaf for leaf, _ in sizes.of_axis):
        starts[leaf] = sum(inputs[each].ndim for each in starts)
    if not starts:
        return []
    shapes = graph.concat([graph.op("Shape", inputs[x], dtype=dtypes.int64) for x in starts], 0)
    places = {symbol: starts[axis.leaf] + axis.dim for symbol, axis in sizes.sources.items()}
    conditions = _conditions(trace)
    for (leaf, dim), size in sizes.of_axis.items():
        if starts[leaf] + dim not in places.values():
            name = Symbol(f"{trace.example.names[leaf]}.size({dim})")
            places[name] = starts[leaf] + dim
            conditions.append(Expr("eq", (name, size.node.original), bool))
    # A cache has hundreds of equal axes, so those are compared in one step.
    pairs: list[Any] = [each.args for each in conditions if _is_pair(each)]  # type: ignore[union-attr]
    found = []
    if others := [each for each in conditions if not _is_pair(each)]:
        parts = [_computed(graph, x, lambda s: graph.gather(shapes, places[s], 0)) for x in others]
        text = "; ".join(map(str, others))[:_LONGEST_MESSAGE]
        found.append((functools.reduce(operator.and_, parts), f"the graph assumes that {text}"))
    if pairs:
        left, right = (graph.gather(shapes, [places[x[side]] for x in pairs], 0) for side in (0, 1))
        found.append((left == right, "the graph assumes that axes with one label are equal"))
    return found


def _is_pair(term: Term) -> bool:
    return isinstance(term, Expr) and term.op == "eq" and all(type(x) is Symbol for x in term.args)


def on_data(graph: Builder, check: Node, value_of: Callable[[Node], Any]) -> Assertion:
    """The condition of a call of `_check`. `value_of` gives a tensor's node its value."""
    condition, sources = check.meta["guard"].expr, dict[Term, Node]()
    pending, seen = list(check.all_input_nodes), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if isinstance(term := node.meta.get("term"), Symbol):
                sources[term] = node
            elif node.target is aten._local_scalar_dense.default:  # a truth value
                sources.update(dict.fromkeys(node.meta["term"].free_symbols, node))
            else:
                pending += node.all_input_nodes

    def read(symbol: Symbol) -> Any:
        node = sources[symbol]
        if node.target is sym_ite:
            node = node.args[0]
        if node.target not in (aten.sym_size.int, aten._local_scalar_dense.default):
            return graph._symbol(symbol)
        source = value_of(node.args[0])
        source = source.real if isinstance(source, Complex) else source
        if node.target is aten.sym_size.int:
            return graph.gather(graph.op("Shape", source, dtype=dtypes.int64), node.args[1], 0)
        return graph.reshape(source, ()).to(_KINDS[symbol.kind])

    return _computed(graph, condition, read), f"the graph assumes of its data that {condition}"


def fixes_a_size(check: Node) -> bool:
    """Whether a call of `_check` has made a size that depends on data look static."""
    env: ShapeEnv = check.meta["env"]
    symbols = check.meta["guard"].expr.free_symbols - env.hints.keys()
    is_size = (each for each in symbols if env.declared_ranges.get(each) == (0, inf))
    return any(not isinstance(env.simplify(each), Expr) for each in is_size)


def withdraw_shapes(scope: Scope) -> None:
    """Claim no static sizes, which a runtime would take on trust where it should check them."""
    for node in scope.nodes:
        for body in (each for each in node.attributes.values() if isinstance(each, Scope)):
            withdraw_shapes(body)
        for value in node.outputs:
            if value not in set(scope.outputs):
                value.shape = None
    for index, value in enumerate(scope.outputs):
        if value.node is not None and value.shape is not None:
            sizes = enumerate(value.shape)
            value.shape = [f"output{index}_dim{i}" if type(n) is int else n for i, n in sizes]


def size_of(value: Value) -> int:
    """About how many elements a value has."""
    return prod(map(typical, value.shape or ()))


def guarded(graph: Builder, value: Value, assertions: Sequence[Assertion]) -> Value:
    for holds, message in assertions:
        value = graph.checked(value, holds, message)
    return value
