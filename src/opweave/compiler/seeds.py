"""The backward pass for when some results get no gradient.

Eager autograd skips their part. Running it on zeros would give NaN wherever those meet infinity.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from opweave.compiler.tracing import Pass, Trace
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.fx import Graph, Node
from opweave.fx.node import map_arg
from opweave.operators.declare.view import View

_FILLS = {aten.full_like.default: 1, aten.new_full.default: 2}  # and where their values are


def _passes_gradient(node: Node) -> bool:
    """Sizes don't, nor do constants that only take their shape from one, unless they are zero."""
    if node.target in _FILLS:
        value = node.args[_FILLS[node.target]]
        return isinstance(value, int | float) and value == 0
    return isinstance(node.meta.get("val"), Tensor | tuple | list)


def _is_new_gradient(node: Node) -> bool:
    value = node.meta.get("val")
    maker: Any = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
    is_view = getattr(maker, "is_view", False) or isinstance(getattr(maker, "declaration", 0), View)
    return isinstance(value, Tensor) and value._dtype.kind in "fc" and not is_view


def without_seeds(trace: Trace, absent: Collection[int]) -> Pass:
    """It takes the same inputs, with zeros for the `absent` gradients of differentiable results."""
    assert trace.backward is not None
    nodes = trace.backward.graph.nodes
    seeds = trace.backward.graph.find_nodes(op="placeholder")[-len(trace.differentiable) :]
    # Whether a gradient that is given leads to a node. One that none leads to has no entry.
    is_fed = {seed: position not in absent for position, seed in enumerate(seeds)}
    graph, copies = Graph(), dict[Node, Node]()
    for node in nodes:
        if node.op == "output":
            graph.output(
                map_arg(node.args[0], lambda x: copies[x] if is_fed.get(x, True) else None)
            )
            break
        copies[node] = graph.node_copy(node, copies.__getitem__)
        feeds = [is_fed[each] for each in node.all_input_nodes if each in is_fed]
        if feeds and _passes_gradient(node):
            is_fed[node] = any(feeds)
            if not is_fed[node] and _is_new_gradient(node):
                # Once this is a kernel, what it takes its shape from is dead code.
                copies[node] = graph.call_function(aten.full_like.default, (copies[node], 0))
                copies[node].meta = node.meta
    return Pass(trace.backward.root, graph)
